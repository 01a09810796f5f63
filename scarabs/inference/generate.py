"""`scarabs generate`: any causal model's answer to one prompt, or to each turn of a conversation, as it comes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, nearest
from scarabs.core.job import Generation
from scarabs.core.job_file import apply_overrides
from scarabs.core.job_paths import located
from scarabs.core.node_copies import keeping_copies
from scarabs.core.settings.base import parse
from scarabs.core.submitted import earlier_output
from scarabs.data.source import BadValue
from scarabs.inference.conversation import converse, write
from scarabs.inference.foreign_tasks import foreign_language_model
from scarabs.pretrained.causal.encoder import prompter_of
from scarabs.pretrained.causal.prompts import Prompter
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.tasks.loading import load_task


def _prompter_of(named: Named) -> Prompter:
    if named.folder and (named.folder / PREPROCESSING_FILE).exists():
        task = load_task(named.folder)
    else:
        named.require_weights()
        task = foreign_language_model(named)
    if not (prompter := prompter_of(task)):
        raise InputError(f"{named.folder} is a model for {task.name}, which writes no text. Use predict.")
    return prompter


def _is_setting(argument: str) -> bool:
    """Also a misspelt one, which is then refused. `x=3` is a prompt."""
    found = re.fullmatch(r"(\w{4,})=\S+", argument)
    return bool(found and nearest(found[1], Generation.model_fields))


def _tokens_of(prompt: str, prompter: Prompter) -> list[int]:
    try:
        return prompter.encode(pa.table({"prompt": [prompt]}), {})[0].tolist()
    except UnicodeError:
        raise InputError("PROMPT is not UTF-8 text. Check the terminal's encoding.") from None
    except BadValue as bad:
        raise InputError(f"PROMPT: {bad.problem}") from None


def _network_of(named: Named) -> Any:
    from scarabs.pretrained.building import loaded_for_use
    from scarabs.training.hardware import choose_device

    return loaded_for_use(named).to(choose_device("auto")).eval()


@keeping_copies()
def generate(model: str, prompt: str | None, arguments: Sequence[str]) -> None:
    if prompt and _is_setting(prompt):
        arguments = [prompt, *arguments]
        prompt = None
    settings = parse(Generation, apply_overrides({}, arguments))
    named = Named(located(earlier_output(model)), settings.trust_remote_code)
    named.verify()
    prompter = replace(_prompter_of(named), limit=longest_sequence(named.config({})), settings=settings)
    if prompt is None:
        converse(prompter, _network_of(named))
    else:
        tokens = _tokens_of(prompt, prompter)
        prompter.continued(_network_of(named), [tokens], write)
        write("\n")
