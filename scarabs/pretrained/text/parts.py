"""What the tasks on labelled text share: a tokenizer, and batches that are padded to their own length."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.data.split_samples import cells_in
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.heads import ENCODER, SEQ2SEQ, TEXTS
from scarabs.pretrained.named import longest_sequence, settled_length
from scarabs.pretrained.supervised import SupervisedTask
from scarabs.pretrained.text.spans.windows import Tokenized, Window
from scarabs.pretrained.tokens import Tokens
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Findings

if TYPE_CHECKING:
    import torch

    from scarabs.training.tasks.task import Batch

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CASED_ENCODER = "distilbert/distilbert-base-cased"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CASED_MULTILINGUAL_ENCODER = "distilbert/distilbert-base-multilingual-cased"  # a token for each Chinese character
IGNORED = -100  # a target that cross_entropy passes over
_TOKENS_IN_A_PASS = 8192
_TOKENS_SCORED_AT_ONCE = {"cpu": 2048, "cuda": 32_768}
_TOKENS_IN_A_WINDOW = 1 << 25
# Their positions start after the padding's id.
_TWO_FEWER_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")
_IDS = pa.large_list(pa.int32())


class TextTask(SupervisedTask):
    groups_by_length = True
    default_length: ClassVar[int] = 512
    multilingual_model: ClassVar[str] = MULTILINGUAL_ENCODER
    truncates: ClassVar[bool] = False  # else a long text is read in windows
    stored: ClassVar[tuple[str, ...]] = ("max_length", "has_types")
    # `second` is another sequence, and `about` is JSON.
    schema = pa.schema(
        {
            "tokens": _IDS,
            "types": _IDS,
            "second": _IDS,
            "targets": pa.large_list(pa.float32()),
            "about": pa.large_string(),
        }
    )
    tokens: Tokens
    max_length: int
    has_types: bool

    # Preparing

    @classmethod
    def longest(cls, config: Any) -> int | None:
        limit, kind = longest_sequence(config), config.get_text_config().model_type
        return limit - 2 * any(name in kind for name in _TWO_FEWER_POSITIONS) if limit and limit > 0 else None

    @classmethod
    def check_config(cls, job: Job, config: Any) -> None:
        settled_length(job.data.max_length, cls.longest(config), cls.default_length, cls.model_of(job)[0])

    def better_model(self, shares: Sequence[Share]) -> str | None:
        """English has hardly a letter beyond ASCII."""
        texts = (str(cells.get(role)) for cells in self.first_rows(shares, 1000) for role in self.inputs)
        letters = [letter.isascii() for text in texts for letter in text[:1000] if letter.isalpha()]
        return self.multilingual_model if sum(letters) < 0.99 * len(letters) else None

    def text_columns(self) -> list[str]:
        """What a new model's tokenizer may learn from."""
        return [self.names[role] for role in self.inputs]

    def learn(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        named, config = self.start(job), self.start_config(job)
        if (self.head == ENCODER and config.is_encoder_decoder) or (
            self.head == TEXTS and config.model_type == "xlnet"
        ):
            raise InputError(
                f"{named.name} is a {config.model_type} model, which this job cannot use. Name an encoder such as BERT."
            )
        self.tokens, notes, warnings = Tokens.of_job(job, named, config, shares, self.text_columns(), mapper)
        tokenizer = self.tokens.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token or tokenizer.eos_token
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        self.max_length = settled_length(job.data.max_length, self.longest(config), self.usual_length(), named.name)
        tokenizer.model_max_length = self.max_length  # where transformers' pipelines cut
        has_room = getattr(config.get_text_config(), "type_vocab_size", 0) > 1
        self.has_types = has_room and "token_type_ids" in tokenizer.model_input_names
        if not self.has_types:  # or pipelines would pass them, and GPT-2 would add their embeddings
            inputs = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = inputs
        findings.notes.extend(notes)
        findings.warnings.extend(warnings)
        self._set_truncation()
        return {"Tokens": f"{len(tokenizer):,}", "Length": f"{self.max_length:,}"}

    def usual_length(self) -> int:
        """`data.max_length` where the job does not state it, and the model has room for it."""
        return self.default_length

    def _set_truncation(self) -> None:
        if self.truncates:
            self.tokens.tokenizer.backend_tokenizer.enable_truncation(self.max_length)

    def count_unknown(self, tokens: list[int], tally: Any) -> None:
        tally["unknown"] += tokens.count(self.tokens.tokenizer.unk_token_id) > len(tokens) / 4

    def remarks(self) -> Mapping[str, str]:
        return {
            **super().remarks(),
            "truncated": f"texts fill data.max_length ({self.max_length:,}), and lose what lies beyond",
            "unknown": "texts are largely unknown to the tokenizer. Name a model for their language",
        }

    def example(self, sequence: Any, targets: Sequence[float] | None = None, about: Any = None) -> Example:
        """`sequence` has `tokens` and `types`."""
        types = sequence.types if self.has_types and any(sequence.types) else None
        return {
            "tokens": sequence.tokens,
            "types": types,
            "targets": targets,
            "about": json.dumps(about) if about else None,
        }

    def window_rows(self) -> int:
        return max(_TOKENS_IN_A_WINDOW // self.max_length, 1)

    def settle(self, job: Job, examples: int, origin: Origin | None) -> Job:
        return super().settle(job, examples, origin).updated(data={"max_length": self.max_length})

    # Storing

    def describe(self, folder: Place) -> dict[str, Any]:
        self.tokens.save(folder)
        return super().describe(folder) | {"new_tokens": self.tokens.new}

    @classmethod
    def restore(cls, described: dict[str, Any], folder: Place) -> Self:
        task = super().restore(described, folder)
        task.tokens = Tokens.load(folder, described["new_tokens"], as_its_class=True)
        task._set_truncation()
        return task

    def identity(self) -> str:
        return fingerprint([super().identity(), self.tokens.digest()])

    # Training

    def new_config_keys(self, config: Any) -> dict[str, Any]:
        keys = self.tokens.config_keys() | {"pad_token_id": self.tokens.tokenizer.pad_token_id}
        return {key: value for key, value in keys.items() if hasattr(config, key)}

    def new_tokens(self) -> list[int]:
        return self.tokens.new

    def lengths(self, table: pa.Table) -> np.ndarray:
        first, second = (pc.list_value_length(table[name]).fill_null(0).to_numpy() for name in ("tokens", "second"))
        return np.maximum(first, second)

    def token_count(self, examples: Examples) -> int:
        return sum(len(pc.list_flatten(examples.table[name])) for name in ("tokens", "second"))

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        return examples.cut(size or max(_TOKENS_IN_A_PASS // int(self.lengths(examples.table).max()), 1))

    def inputs_of(self, sequences: Sequence[Example]) -> Batch:
        import torch

        tokens = [sequence["tokens"] for sequence in sequences]
        ids, lengths = padded(tokens, self.tokens.tokenizer.pad_token_id), torch.tensor(list(map(len, tokens)))
        inputs = {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}
        if self.has_types:
            inputs["token_type_ids"] = padded([row.get("types") or [0] * len(row["tokens"]) for row in sequences], 0)
        return inputs

    def training_collator(self, job: Job) -> Callable[[Examples, int], Batch]:
        return lambda examples, epoch: self.training_batch(examples.table.to_pylist())

    @abstractmethod
    def training_batch(self, rows: list[Example]) -> Batch: ...

    def spelt_out(self, example: pa.Table) -> list[tuple[str, bool]]:
        (row,), decode = example.to_pylist(), self.tokens.tokenizer.decode
        second = [("\n", False), (decode(row["second"]), self.head == SEQ2SEQ)] if row["second"] else []
        return [(decode(row["tokens"]), False), *second]

    # Scoring

    def collate(self, table: pa.Table) -> Batch:
        """Rows are scored through `by_length`, so they become tensors only there."""
        return {"rows": [row | {"about": json.loads(row["about"] or "null")} for row in table.to_pylist()]}

    def scored_rows(self, split: Split) -> Iterator[Any]:
        """What each example of a split keeps for its scoring."""
        return map(json.loads, cells_in(split, "about", self.window_rows()))

    def by_length(
        self, model: Any, sequences: Sequence[Example], run: Callable[[Batch, list[Example]], Any], copies: int = 1
    ) -> list[Any]:
        """What `run` gives for each sequence, from passes over similar lengths."""
        from scarabs.training.world import on_device

        found: list[Any] = [None] * len(sequences)
        most = _TOKENS_SCORED_AT_ONCE.get(model.device.type, 2048) // copies
        for group in _groups([len(sequence["tokens"]) for sequence in sequences], most):
            own = [sequences[at] for at in group]
            for at, result in zip(group, run(on_device(self.inputs_of(own), model.device), own), strict=True):
                found[at] = result
        return found

    def by_window(
        self, model: Any, rows: Sequence[Example], run: Callable[[Batch, list[Window]], Any]
    ) -> list[list[tuple[Window, Any]]]:
        """For each row, the windows of its `whole` text, each with what `run` gives for it."""
        windows = [Tokenized(**row["whole"]).windows(self.max_length) for row in rows]
        flat = [{"tokens": one.tokens, "types": one.types, "window": one} for own in windows for one in own]
        found = iter(self.by_length(model, flat, lambda inputs, own: run(inputs, [one["window"] for one in own])))
        return [[(window, next(found)) for window in own] for own in windows]


def _groups(lengths: list[int], most_tokens: int) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    while order:
        size = max(most_tokens // lengths[order[0]], 1)
        yield order[:size]
        order = order[size:]


def padded(rows: Sequence[Sequence[Any]], filler: int) -> torch.Tensor:
    import torch

    matrix = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for at, row in enumerate(rows):
        matrix[at, : len(row)] = row
    return torch.from_numpy(matrix)


def training_sizes(tallies: Mapping[str, Counter[str]], what: str) -> dict[int, int]:
    """How often the training rows had each size, from keys such as `answer of 3`."""
    start, tally = f"{what} of ", tallies.get("train", Counter())
    return {int(key.removeprefix(start)): count for key, count in tally.items() if key.startswith(start)}


def model_inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
