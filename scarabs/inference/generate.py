"""`scarabs generate`: one prompt's answer from any causal model, written as it comes."""

import sys
from collections.abc import Sequence

import pyarrow as pa

from scarabs.cluster.submitted import earlier_output
from scarabs.data.source import BadValue
from scarabs.errors import InputError
from scarabs.job import Generation
from scarabs.job_file import apply_overrides, located
from scarabs.language.packing import sequences_in
from scarabs.language.sources import Named
from scarabs.language.tokens import Tokens
from scarabs.run_folder import PREPROCESSING_FILE
from scarabs.settings import parse
from scarabs.tasks.base import load_task
from scarabs.tasks.language import LanguageTask
from scarabs.tasks.sft import SftTask


def _task_of(named: Named) -> LanguageTask:
    if named.folder and (named.folder / PREPROCESSING_FILE).exists():
        if not isinstance(task := load_task(named.folder), LanguageTask):
            raise InputError(f"{named.folder} is a model for {task.name}, which writes no text. Use predict.")
        return task
    if not named.has_weights:
        raise InputError(f"{named.name} has no weights. Name a trained model's folder, or a hub id.")
    tokenizer = named.tokenizer()
    return SftTask(Tokens(tokenizer, []), {}, 0, "", is_chat=bool(tokenizer.chat_template))


def generate(model: str, prompt: str, arguments: Sequence[str]) -> None:
    settings = parse(Generation, apply_overrides({}, arguments))
    named = Named(located(earlier_output(model)), settings.trust_remote_code)
    task = _task_of(named).with_options(settings.model_dump())
    task.note_limit(named.config({}))
    try:
        (tokens,) = sequences_in(task.encode(pa.table({task.names.get("prompt", "prompt"): [prompt]}), False), "prompt")
    except BadValue as bad:
        raise InputError(f"PROMPT: {bad.problem}") from None

    from scarabs.language.building import loaded
    from scarabs.training.hardware import choose_device

    def write(text: str) -> None:
        sys.stdout.write(text)
        sys.stdout.flush()

    task.continued(loaded(named, {}).to(choose_device("auto")).eval(), [tokens.tolist()], write)
    write("\n")
