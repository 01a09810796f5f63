"""`scarabs generate`: one prompt's answer from any causal model, written as it comes."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Generation
from scarabs.core.job_file import apply_overrides
from scarabs.core.job_paths import located
from scarabs.core.node_copies import keeping_copies
from scarabs.core.settings.base import parse
from scarabs.core.submitted import earlier_output
from scarabs.data.source import BadValue
from scarabs.inference.foreign_tasks import foreign_language_model
from scarabs.pretrained.causal.encoder import CausalEncoder
from scarabs.pretrained.causal.prompts import Prompter
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.tasks.loading import load_task


def _prompter_of(named: Named) -> Prompter:
    if named.folder and (named.folder / PREPROCESSING_FILE).exists():
        task = load_task(named.folder)
    elif named.has_weights:
        task = foreign_language_model(named)
    else:
        raise InputError(f"{named.name} has no weights. Name a trained model's folder, or a hub id.")
    if not isinstance(task.encoder, CausalEncoder):
        raise InputError(f"{named.folder} is a model for {task.name}, which writes no text. Use predict.")
    return task.encoder.prompter


@keeping_copies()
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

    from scarabs.pretrained.building import loaded_for_use
    from scarabs.training.hardware import choose_device

    def write(text: str) -> None:
        sys.stdout.write(text)
        sys.stdout.flush()

    network = loaded_for_use(named).to(choose_device("auto")).eval()
    prompter.continued(network, [tokens.tolist()], write)
    write("\n")
