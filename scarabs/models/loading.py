"""Saving and loading any transformers model, strictly and without its progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.utils import logging

from scarabs.errors import InputError, listed


@contextmanager
def _quiet() -> Iterator[None]:
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def save_model(model: PreTrainedModel, folder: Path) -> None:
    with _quiet():
        model.save_pretrained(folder)


def load_whole(auto_class: Any, folder: Path) -> PreTrainedModel:
    """transformers fills a missing weight with noise and carries on, which must not pass for a trained model."""
    try:
        with _quiet():
            model, report = auto_class.from_pretrained(
                folder, output_loading_info=True, use_safetensors=True, trust_remote_code=False
            )
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"The model in {folder} is damaged: {cause}. Copy the whole folder again.") from None
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise InputError(f"The weights in {folder} do not fit its config.json: {listed(wrong, 3)}. Copy it again.")
    # Weights come mapped from the file at odd addresses, where matrix products round differently.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model
