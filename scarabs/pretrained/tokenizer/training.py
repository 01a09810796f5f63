"""From a corpus to a tokenizer's folder."""

from collections.abc import Sequence
from pathlib import Path

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.tokenizer import FIXED_PIECES, SPACE, TokenizerSettings
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.tokenizer.pieces import MODEL_FILE, learn_pieces, model_format
from scarabs.pretrained.tokenizer.sample import draw_sample

MEASURED_PASSAGES = 5000


def train_tokenizer(
    shares: Sequence[Share],
    columns: Sequence[str],
    settings: TokenizerSettings,
    seed: int,
    mapper: Mapper,
    folder: Path,
) -> list[str]:
    """Learn from the training rows, write both forms of the tokenizer into `folder`, and return lines to show."""
    model_format()  # says what to install before the corpus is read
    sample = draw_sample(shares, columns, max(round(settings.sample_mb * 1e6), 1), seed, mapper)
    passages = sample.passages.to_pylist()
    if not any(passage.strip() for passage in passages):
        raise InputError(
            f"The column {quoted(columns[0])} holds no text to learn a tokenizer from. Name one that does."
        )
    model = learn_pieces(passages, settings)

    from scarabs.pretrained.tokenizer.fast import fast_tokenizer

    tokenizer = fast_tokenizer(model)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    tokenizer.save_pretrained(folder)

    measured = passages[:MEASURED_PASSAGES]  # they are in a random order
    ids = [number for row in tokenizer(measured, add_special_tokens=False)["input_ids"] for number in row]
    as_bytes = sum(3 <= number < len(FIXED_PIECES) for number in ids)
    lines = [
        f"Learned {settings.vocab_size:,} tokens from a sample of {_size(_bytes_of(passages))}, "
        f"out of {_size(sample.bytes_read)} of text.",
        f"{_bytes_of(measured) / len(ids):.2f} bytes per token on the sample; "
        f"{as_bytes / len(ids):.1%} of the tokens are line ends or bytes of rare characters.",
    ]
    if any(SPACE in passage for passage in passages):
        lines.append(f"The text holds the character {SPACE} (U+2581), which SentencePiece reads as a space.")
    return lines


def _bytes_of(passages: Sequence[str]) -> int:
    return sum(len(passage.encode()) for passage in passages)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 10**6 else f"{count / 1e3:.1f} KB"
