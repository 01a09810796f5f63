"""Pretraining: every token of the text, cut into blocks of `max_length`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job
from scarabs.data import values
from scarabs.data.blocks import Blocks, blocks_of, stream_table
from scarabs.data.cache import Split
from scarabs.data.source import BadValue, Chunk, Source, column_of
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chats.literal import without_control_tokens
from scarabs.pretrained.causal.chats.messages import one_line_end
from scarabs.pretrained.causal.documents import document_tokens
from scarabs.pretrained.causal.encoder import CausalEncoder
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.training.tasks.encoder import Findings, Roles, Tallies, Use, with_tally
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.task import Task

_SAMPLED_CHARACTERS = 1 << 15
EMBEDDING_FACTOR = 5.0  # of the learning rate. New embeddings would otherwise lag behind the layers that Muon trains


def pretrain() -> Task:
    return Task("pretrain", DocumentEncoder(), CausalModel(default_model="llama"), Pretraining(), "text-generation")


class DocumentEncoder(CausalEncoder):
    roles = Roles(inputs=("text",))
    joins_chunks = True

    def check_job(self, job: Job) -> None:
        data = job.data
        if data.mix and not (isinstance(data.train, list) and len(data.train) == len(data.mix)):
            raise InputError("data.mix needs one weight for each entry in the list data.train.")

    def columns_in(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        self.require_roles([source], [names["text"]])
        return [names["text"]]

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        self.fit_tokenizer(job, shares, mapper, findings, texts=[self.names["text"]])

    def encode_examples(self, chunk: Chunk, use: Use) -> pa.Table:
        tokenizer, cells = self.tokens.tokenizer, column_of(chunk.table, self.names["text"]).to_pylist()
        for row, cell in enumerate(cells):
            if not isinstance(cell, str | int | float | None):
                problem = f"{quoted(cell)} is not text. For conversations, use the task sft."
                raise BadValue(row, problem, self.names["text"])
        texts, end = [one_line_end(str(cell)) for cell in cells if cell not in (None, "")], tokenizer.eos_token_id
        backend, marked = tokenizer.backend_tokenizer, self._count_with_control_tokens(texts)
        documents = [
            tokens if len(tokens) and tokens[-1] == end else np.append(tokens, np.int32(end))
            for tokens in document_tokens(without_control_tokens(backend) if marked else backend, texts)
        ]
        sizes = [len(text.encode()) for text in texts]
        tally = {"documents": len(texts), "tokens": sum(map(len, documents)), "bytes": sum(sizes), "marked": marked}
        return with_tally(stream_table(documents, sizes), tally | {"rows_skipped": len(chunk) - len(texts)})

    def shortened(self, sample: Chunk) -> Chunk:
        table, name = sample.table, self.names["text"]
        if not values.is_text((texts := column_of(table, name)).type):
            return sample
        starts = pc.utf8_slice_codeunits(texts, 0, _SAMPLED_CHARACTERS)
        return replace(sample, table=table.set_column(table.column_names.index(name), name, starts))

    def _count_with_control_tokens(self, texts: list[str]) -> int:
        control = [token.content for token in self.tokens.tokenizer.added_tokens_decoder.values() if token.special]
        pattern = "|".join(map(re.escape, control))
        return int(values.matches(pa.array(texts, pa.large_string()), pattern).sum()) if control and texts else 0

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        for split, tally in tallies.items():
            if tally["rows_skipped"]:
                findings.warnings.append(f"Of the {split} rows, {tally['rows_skipped']:,} were left out as empty.")
            if tally["marked"]:
                findings.notes.append(
                    f"Of the {split} documents, {tally['marked']:,} spell out a control token such as "
                    f"{self.tokens.tokenizer.eos_token}. It is learnt as text, so give each document a row of its own."
                )
        if found := tallies.get("train"):
            findings.notes.append(
                f"The training text has {found['documents']:,} documents and {found['tokens']:,} tokens, of "
                f"{found['bytes'] / max(found['tokens'], 1):.2f} bytes each. A row is a block of {self.max_length:,}."
            )

    def view(self, split: Split, job: Job | None) -> Split:
        return Blocks(split, self.max_length, self.tokens.tokenizer.eos_token_id, job.data.mix if job else None)

    def examples_of(self, encoded: pa.Table) -> pa.Table:
        return blocks_of(encoded, self.max_length, self.tokens.tokenizer.eos_token_id)


class Pretraining(NextTokens):
    key_groups = ("teacher", "temperature")
    usual_signs: Mapping[str, int] = {"loss": -1, "perplexity": -1, "bits_per_byte": -1}
    defaults: Mapping[str, Any] = {"batch_size": 8, "learning_rate": 5e-5, "epochs": 1}
    takes_own_metrics = False
    packs = False  # a block fills its sequence

    def scale_learning_rates(self, model: Any, job: Job) -> None:
        if job.train.optimizer == "muon" and not self.model_source.is_trained:
            model.get_input_embeddings().weight.rate_factor = EMBEDDING_FACTOR

    def _choose_attention(self, model: Any, job: Job | None) -> str:
        from scarabs.pretrained.causal.blockwise import attend_in_blocks

        if job and job.train.precision == "bf16":
            attend_in_blocks(model)
        return super()._choose_attention(model, job)

    def observe_examples(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        return super().observe_examples(model, batch) | {"bytes": batch["bytes"].cpu().numpy()}

    def observe_unigrams(self, examples: pa.Table, nats: np.ndarray) -> dict[str, np.ndarray]:
        return super().observe_unigrams(examples, nats) | {"bytes": examples["bytes"].to_numpy()}

    def metrics(self, observed: Observed) -> Metrics:
        bits = observed["nats"].sum() / math.log(2)
        return super().metrics(observed) | {"bits_per_byte": float(bits / observed["bytes"].sum())}
