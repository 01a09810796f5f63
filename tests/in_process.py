"""Tells the tests that start processes from those that `make check` runs, by reading what their code refers to."""

import inspect
from types import CodeType

# Whatever starts a server, a browser, torchrun or Ray comes down to one of these.
STARTING = {"subprocess", "multiprocessing", "embedded_ray"}


def starts_processes(item):
    """Whether a test, one of its fixtures, or any helper of theirs in this folder names one of `STARTING`."""
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    waiting, seen = [item.function, *fixtures], set()
    while waiting:
        helper = inspect.unwrap(waiting.pop())
        if helper in seen or not helper.__module__.startswith("tests."):
            continue
        seen.add(helper)
        if inspect.isclass(helper):
            waiting += filter(inspect.isfunction, vars(helper).values())
            continue
        names = _global_names(helper.__code__)
        if names & STARTING:
            return True
        named = [helper.__globals__.get(name) for name in names]
        for module in filter(inspect.ismodule, named.copy()):  # as in `language.train`
            named += [vars(module).get(name) for name in names]
        waiting += [one for one in named if inspect.isfunction(one) or inspect.isclass(one)]
    return False


def _global_names(code):
    """With the names of attributes, and those of the functions defined inside it."""
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)
