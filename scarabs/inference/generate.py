"""`scarabs generate`: one prompt's answer from any causal model, written as it comes."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from scarabs.data.source import BadValue
from scarabs.errors import InputError
from scarabs.job import Generation
from scarabs.job_file import apply_overrides
from scarabs.job_paths import located
from scarabs.language.prompts import Prompter
from scarabs.model_folder import PREPROCESSING_FILE
from scarabs.pretrained.causal.turns import ChatWriter
from scarabs.pretrained.sources import Named, longest_sequence
from scarabs.settings.base import parse
from scarabs.submitted import earlier_output
from scarabs.tasks.language import LanguageTask
from scarabs.tasks.loading import load_task


def _prompter_of(named: Named) -> Prompter:
    if named.folder and (named.folder / PREPROCESSING_FILE).exists():
        if not isinstance(task := load_task(named.folder), LanguageTask):
            raise InputError(f"{named.folder} is a model for {task.name}, which writes no text. Use predict.")
        return task.prompter
    if not named.has_weights:
        raise InputError(f"{named.name} has no weights. Name a trained model's folder, or a hub id.")
    tokenizer = named.tokenizer()
    return Prompter(ChatWriter(tokenizer), is_chat=bool(tokenizer.chat_template))


def generate(model: str, prompt: str, arguments: Sequence[str]) -> None:
    settings = parse(Generation, apply_overrides({}, arguments))
    named = Named(located(earlier_output(model)), settings.trust_remote_code)
    named.verify()
    prompter = replace(_prompter_of(named), limit=longest_sequence(named.config({})), settings=settings)
    try:
        (tokens,) = prompter.encode(pa.table({"prompt": [prompt]}), {})
    except UnicodeError:
        raise InputError("PROMPT is not UTF-8 text. Check the terminal's encoding.") from None
    except BadValue as bad:
        raise InputError(f"PROMPT: {bad.problem}") from None

    from scarabs.pretrained.building import loaded
    from scarabs.training.hardware import choose_device

    def write(text: str) -> None:
        sys.stdout.write(text)
        sys.stdout.flush()

    network = loaded(named, {}, is_verified=True).to(choose_device("auto")).eval()
    prompter.continued(network, [tokens.tolist()], write)
    write("\n")
