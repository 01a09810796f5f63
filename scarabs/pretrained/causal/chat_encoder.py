"""The encoder of the tasks on chats: prompts, answers and conversations in any format, through the chat template."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.source import Chunk, Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chat_rows import WITHOUT_A_LIMIT, ChatRows
from scarabs.pretrained.causal.chats.examples import length_needed, notes_of, warnings_of
from scarabs.pretrained.causal.chats.formats import Layout, Reader, all_names, is_chat_format, layouts_in
from scarabs.pretrained.causal.chats.template import INSTRUCTION_TEMPLATE
from scarabs.pretrained.causal.encoder import DEFAULT_LENGTH, CausalEncoder
from scarabs.pretrained.causal.grading import Grading
from scarabs.pretrained.causal.matching import MATCHES
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import Findings, Tallies, Use

SCORE_APART = "Score pairs and single answers in separate calls."
_OF_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}


class ChatEncoder(CausalEncoder):
    key_groups = (*CausalEncoder.key_groups, "chats", "ignore")
    is_all_chat = False  # whether prompts and answers in plain text go through the template too
    counts: Sequence[int] = ()  # of the training answers of each kind, where they are of several
    stated_answer_length: int | None = None  # by a call, in place of the grading's
    _first_layout: Mapping[str, str] = {}  # of the training files
    _fits_length = False  # whether `max_length` is still the model's limit, and is to be lowered to the data's

    def __init__(self, rows: ChatRows) -> None:
        self.rows, self.formats, self.roles, self.token_columns = rows, rows.formats, rows.roles, rows.token_columns

    # Fitting

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        kinds = [role for role in ("messages", "prompt", "text") if role in job.data.columns]
        if len(kinds) > 1:
            raise InputError(
                f"data.columns names both {kinds[0]} and {kinds[1]}, and a row is read by one. Remove the other."
            )

    @property
    def usual_roles(self) -> Sequence[str]:
        """Those that a file is asked for if it is in no known format."""
        return (*self.roles.inputs, *self.roles.labels)

    def _layouts(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[Layout]:
        source.adopt([*names.values(), *all_names(self.formats)])
        if not (layouts := layouts_in(source.columns, self.formats, names, ignored)):
            self.require_roles([source], [names.get(role, role) for role in self.usual_roles])
            raise InputError(f"data.columns and data.ignore leave no prompt and answer in {source.name}. Correct them.")
        return layouts

    def columns_in(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        read = [name for layout in self._layouts(source, names, ignored) for name in layout.values()]
        read += self.grading.columns_in(source, ignored) if self.grading else []
        return list(dict.fromkeys([*read, *self.rows.further_columns(source, names, ignored)]))

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        super().check_input(job, sources, origin)
        if grading := Grading.of(job):
            for source in chain.from_iterable(sources.values()):
                grading.columns_in(source, job.data.ignore)

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        self.fit_tokenizer(job, shares, mapper, findings)
        if not self.model_source.is_trained:
            findings.warnings.append(
                f"{self.model_source.start(job).name} has no weights, so this run starts from random ones."
            )
        self.ignored, self.grading = job.data.ignore, Grading.of(job)
        sources = {id(share.piece.source): share.piece.source for share in shares}.values()
        layouts = [layout for source in sources for layout in self._layouts(source, self.names, self.ignored)]
        self._first_layout = layouts[0]
        has_chats = any(map(is_chat_format, layouts))
        if job.data.chat is None:
            self.is_all_chat = (
                has_chats or self.rows.is_chat_model(self, job) or any(mapper(self._has_messages, shares))
            )
        else:
            self.is_all_chat = job.data.chat
        tokenizer, are_texts = self.tokens.tokenizer, not any("messages" in layout for layout in layouts)
        if self.is_all_chat and (has_chats or job.data.chat) and are_texts and not tokenizer.chat_template:
            tokenizer.chat_template = INSTRUCTION_TEMPLATE
            findings.notes.append("The model has no chat template, so it gets one with Alpaca's headings.")
        if job.model.lora:
            self.untrained_markers = self._untrained_markers(self.model_source.start(job))
        if job.data.max_length is None:
            self.max_length = longest_sequence(self.model_source.start_config(job)) or WITHOUT_A_LIMIT
            self._fits_length = True
        self.rows.finish_fitting(self, job)

    def _has_messages(self, share: Share) -> bool:
        for _, chunk in share.chunks(self.labelled_columns(share.piece.source)):
            with chunk.blame():
                for row in Reader(chunk.table, self.formats, self.names, self.ignored):
                    if any(isinstance(row.get(role), list | dict) for role in ("prompt", *self.usual_roles)):
                        return True
        return False

    def _untrained_markers(self, start: Named) -> list[int]:
        """A base model stops at the end of a document, and has never written the token that ends a turn."""
        writer, tokenizer = self.prompter.writer, self.tokens.tokenizer
        known = set(start.stop_tokens() or [tokenizer.eos_token_id])
        if not start.record().get("is_chat", True):  # it lists the template's stops, but was trained on plain text
            known = {tokenizer.eos_token_id}
        if tokenizer.convert_tokens_to_ids(writer.stops[0]) in known:
            return []
        markers = tokenizer.convert_tokens_to_ids([*writer.template.turn_tokens, *writer.stops])
        return sorted(set(markers) - known - {tokenizer.bos_token_id})

    # Encoding

    def alternative_inputs(self) -> list[str]:
        answers = ["completion", *self.token_columns, *self.names.values()] if self.rows.scored_formats else []
        return list(dict.fromkeys([*super().alternative_inputs(), *answers]))

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        if labelled or not (formats := self.rows.scored_formats):
            return super().check_sources(sources, labelled)
        kinds: dict[str, Source] = {}
        for source in sources:
            source.adopt([*self.names.values(), *all_names(formats)])
            if not (layouts := layouts_in(source.columns, formats, self.names, self.ignored)):
                raise InputError(
                    f"{source.name} has no answers to score. Give it the columns prompt and completion, or messages, "
                    "or chosen and rejected."
                )
            kinds.setdefault("pairs" if "chosen" in layouts[0] else "single", source)
        if len(kinds) > 1:
            raise InputError(f"{kinds['pairs'].name} has pairs, and {kinds['single'].name} has not. {SCORE_APART}")

    def encode(self, chunk: Chunk, use: Use) -> pa.Table:
        if not self.rows.scored_formats:
            return super().encode(chunk, use)
        with chunk.blame():
            return self.encode_examples(chunk, use)

    def encode_examples(self, chunk: Chunk, use: Use) -> pa.Table:
        return self.rows.encode(self, chunk, use)

    def take_options(self, options: dict[str, Any]) -> None:
        if self.rows.scored_formats:  # it generates nothing
            return
        self.grading = Grading.with_options(self.grading, options)
        is_length_stated = "max_new_tokens" in options
        super().take_options(options)
        if is_length_stated:
            self.stated_answer_length = self.prompter.settings.max_new_tokens

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        self.rows.review_tallies(self, tallies, findings)
        findings.warnings.extend(problems := warnings_of(tallies, self.max_length))
        if empty := [split for split, tally in tallies.items() if not tally["kept"]]:
            raise InputError(f"None of the {empty[0]} rows is left to use. {' '.join(problems)}")
        # So that `predict` finds its prompts in a file like the first.
        asked = {role: name for role, name in self._first_layout.items() if role in ("messages", "prompt", "input")}
        self.names = {**asked, **self.names}
        if self._fits_length:
            self.max_length = min(max(length_needed(tallies), DEFAULT_LENGTH), self.max_length)
            findings.table[-1][-1] = f"{self.max_length:,}"
        if tally := tallies.get("train"):
            self.prompter.is_chat = tally["chats"] >= tally["plain"]
            self.untrained_markers = self.untrained_markers if tally["chats"] else ()
            self.prompter.thinks = 2 * tally["reasoned"] > tally["chats"]
            findings.notes.extend(notes_of(tally))
            if not self.prompter.is_chat and self.tokens.tokenizer.chat_template:
                findings.notes.append(
                    "Plain text is learnt as it is. To put it in the chat template, set data.chat=true."
                )

    # Grading

    def optional_metrics(self) -> Collection[str]:
        return MATCHES

    def ask_for_metrics(self, names: Sequence[str]) -> None:
        if not (names or self.grading):
            return
        sampling = self.prompter.settings.model_dump(include=_OF_SAMPLING, exclude_none=True)
        if odd := [key for key, value in sampling.items() if (key, value) != ("temperature", 0)]:
            raise InputError(f"Answers are scored as greedy search gives them, so {odd[0]} has no effect. Remove it.")
        self.grading = (self.grading or Grading()).with_metrics(names)
        if self.stated_answer_length:
            self.grading = replace(self.grading, max_new_tokens=self.stated_answer_length)

    def rewards(self) -> Sequence[str]:
        return self.grading.rewards if self.grading else ()

    # Storing

    def fitted(self) -> dict[str, Any]:
        own = {"is_all_chat": self.is_all_chat, "thinks": self.prompter.thinks, "ignored": list(self.ignored)}
        return super().fitted() | own | {"untrained_markers": list(self.untrained_markers)}

    def describe(self, folder: Place) -> dict[str, Any]:
        """The grading is no part of the identity, since a run may continue with other metrics."""
        own = {"grading": self.grading and asdict(self.grading), "counts": list(self.counts)}
        return super().describe(folder) | {name: value for name, value in own.items() if value}

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        super().restore(described, folder)
        self.grading = Grading(**described["grading"]) if "grading" in described else None
        self.counts = described.get("counts", ())
        self.is_all_chat, self.prompter.thinks = described.get("is_all_chat", False), described.get("thinks", False)
        self.ignored, self.untrained_markers = described.get("ignored", ()), described.get("untrained_markers", ())
