"""What the encoders of labelled text share: a tokenizer, and examples that are sequences of its tokens."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.cache import Split
from scarabs.data.cells import Cells
from scarabs.data.inputs import Reads
from scarabs.data.source import Chunk
from scarabs.data.split_samples import cells_in
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.heads import ENCODER, SEQ2SEQ, TEXTS
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.named import longest_sequence, settled_length
from scarabs.pretrained.text.batches import padded
from scarabs.pretrained.tokens import Tokens
from scarabs.training.tasks import rows as row_reading
from scarabs.training.tasks.encoder import Encoder, Findings, Tallies, Use
from scarabs.training.tasks.objective import Batch
from scarabs.training.tasks.rows import Example

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CASED_ENCODER = "distilbert/distilbert-base-cased"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CASED_MULTILINGUAL_ENCODER = "distilbert/distilbert-base-multilingual-cased"  # a token for each Chinese character
_TOKENS_IN_A_WINDOW = 1 << 25
# Their positions start after the padding's id.
_TWO_FEWER_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")
_IDS = pa.large_list(pa.int32())


class TextEncoder(Encoder):
    model_source: Transformers
    reads: Reads = "records"
    share_rows = row_reading.SHARE_ROWS
    key_groups = ("tokenizer", "bad rows")
    default_length = 512
    truncates = False  # else a long text is read in windows
    counts_ends = False  # an encoder-decoder that classifies wants as many end tokens in every row
    stored: tuple[str, ...] = ("max_length", "has_types")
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

    # Fitting

    def check_job(self, job: Job) -> None:
        row_reading.check_roles(job)

    def longest(self, config: Any) -> int | None:
        limit, kind = longest_sequence(config), config.get_text_config().model_type
        if not limit or limit < 0:
            return None
        return limit - 2 if any(name in kind for name in _TWO_FEWER_POSITIONS) else limit

    def check_config(self, job: Job, config: Any) -> None:
        settled_length(
            job.data.max_length, self.longest(config), self.default_length, self.model_source.model_of(job)[0]
        )

    def text_columns(self) -> list[str]:
        """What a new model's tokenizer may learn from."""
        return [self.names[role] for role in self.roles.inputs]

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        findings.add_columns(self.fit_tokenizer(job, shares, mapper, findings))

    def fit_tokenizer(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> dict[str, str]:
        """Gives what the findings' table is to say of it."""
        named, config = self.model_source.start(job), self.model_source.start_config(job)
        head = self.model_source.head
        if (head == ENCODER and config.is_encoder_decoder) or (head == TEXTS and config.model_type == "xlnet"):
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
        self.set_truncation()
        return {"Tokens": f"{len(tokenizer):,}", "Length": f"{self.max_length:,}"}

    def usual_length(self) -> int:
        """`data.max_length` where the job does not state it, and the model has room for it."""
        return self.default_length

    def set_truncation(self) -> None:
        if self.truncates:
            self.tokens.tokenizer.backend_tokenizer.enable_truncation(self.max_length)

    def fill_defaults(self, job: Job) -> Job:
        return job.updated(data={"max_length": self.max_length})

    # Encoding

    @abstractmethod
    def examples(self, cells: Cells, use: Use) -> list[Example]:
        """Of one row: one, except in training, where a row may give any number."""

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        return row_reading.encode(self, chunk, partial(self.examples, use=use), self.schema, use != "predict")

    def tokenized(self, *texts: str, tally: Counter[Any] | None = None) -> Any:
        """A text or a pair, for an encoder that `truncates`."""
        tokenizer = self.tokens.tokenizer
        encoded = tokenizer.backend_tokenizer.encode(*texts)
        tokens = encoded.ids or [tokenizer.pad_token_id]
        if self.counts_ends:
            end, added = tokenizer.eos_token_id, encoded.special_tokens_mask
            tokens = [token for token, is_added in zip(encoded.ids, added, strict=True) if is_added or token != end]
            tokens = tokens if end in tokens else [*tokens[: self.max_length - 1], end]
        if tally is not None:
            tally["truncated"] += len(tokens) >= self.max_length
            self.count_unknown(tokens, tally)
        return SimpleNamespace(tokens=tokens, types=encoded.type_ids)

    def example(self, sequence: Any, targets: Sequence[float] | None = None, about: Any = None) -> Example:
        """`sequence` has `tokens` and `types`."""
        types = sequence.types if self.has_types and any(sequence.types) else None
        return {
            "tokens": sequence.tokens,
            "types": types,
            "targets": targets,
            "about": json.dumps(about) if about else None,
        }

    def count_unknown(self, tokens: list[int], tally: Any) -> None:
        tally["unknown"] += tokens.count(self.tokens.tokenizer.unk_token_id) > len(tokens) / 4

    def remarks(self) -> Mapping[str, str]:
        """For each thing that `examples` tallies and the user should know, the words that follow its count."""
        return {
            "truncated": f"texts fill data.max_length ({self.max_length:,}), and lose what lies beyond",
            "unknown": "texts are largely unknown to the tokenizer. Name a model for their language",
        }

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        row_reading.report(self, tallies, self.remarks(), findings)

    def take_options(self, options: dict[str, Any]) -> None:
        row_reading.take_options(self, options)

    def window_rows(self) -> int:
        return max(_TOKENS_IN_A_WINDOW // self.max_length, 1)

    def scored_rows(self, split: Split) -> Iterator[Any]:
        """What each example of a split keeps for its scoring."""
        return map(json.loads, cells_in(split, "about", self.window_rows()))

    def decode_example(self, example: pa.Table) -> list[tuple[str, bool]]:
        (row,) = example.to_pylist()
        decode = self.tokens.tokenizer.decode
        runs = [(decode(row["tokens"]), False)]
        if row["second"]:
            runs += [("\n", False), (decode(row["second"]), self.model_source.head == SEQ2SEQ)]
        return runs

    # For the model

    def config_keys(self, config: Any) -> dict[str, Any]:
        keys = self.tokens.config_keys() | {"pad_token_id": self.tokens.tokenizer.pad_token_id}
        return {key: value for key, value in keys.items() if hasattr(config, key)}

    def new_tokens(self) -> list[int]:
        return self.tokens.new

    def outputs(self) -> dict[str, Any]:
        return {}

    def inputs_of(self, sequences: Sequence[Example]) -> Batch:
        import torch

        tokens = [sequence["tokens"] for sequence in sequences]
        ids = padded(tokens, self.tokens.tokenizer.pad_token_id)
        lengths = torch.tensor(list(map(len, tokens)))
        inputs = {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}
        if self.has_types:
            inputs["token_type_ids"] = padded([row.get("types") or [0] * len(row["tokens"]) for row in sequences], 0)
        return inputs

    # Storing

    def describe(self, folder: Place) -> dict[str, Any]:
        self.tokens.save(folder)
        return super().describe(folder) | {"new_tokens": self.tokens.new}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        super().restore(described, folder)
        self.tokens = Tokens.load(folder, described["new_tokens"], as_its_class=True)
        self.set_truncation()

    def identity(self) -> str:
        return fingerprint([super().identity(), self.tokens.digest()])


def training_sizes(tallies: Tallies, what: str) -> dict[int, int]:
    """How often the training rows had each size, from keys such as `answer of 3`."""
    start, tally = f"{what} of ", tallies.get("train", Counter())
    return {int(key.removeprefix(start)): count for key, count in tally.items() if key.startswith(start)}
