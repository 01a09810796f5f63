"""The contract in pyproject.toml orders the packages. This keeps cycles out of each of them."""

from graphlib import CycleError, TopologicalSorter

import grimp


def find_cycle(package):
    """Imports inside functions count, and those under TYPE_CHECKING do not."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_no_modules_import_each_other():
    assert find_cycle("scarabs") == []


def test_an_import_inside_a_function_closes_a_cycle(tmp_path, monkeypatch):
    (package := tmp_path / "tangled").mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("import tangled.second")
    (package / "second.py").write_text("def later():\n    import tangled.first")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_cycle("tangled")) == {"tangled.first", "tangled.second"}
