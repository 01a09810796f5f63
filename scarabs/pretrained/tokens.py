"""A job's tokenizer: its model's, another, or one trained first; with any chat template and tokens that it adds."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from scarabs.core.errors import InputError
from scarabs.core.hashing import fingerprint
from scarabs.core.job import Job
from scarabs.core.settings.tokenizer import TokenizerSettings
from scarabs.core.storage import Place
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.multimodal import is_multimodal
from scarabs.pretrained.named import Named, explained
from scarabs.training.model_folder import TOKENIZER_FILE

# With which a multimodal model's processor is loaded, beside those of the tokenizer.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")


def is_tokenizer_file(name: str) -> bool:
    return bool(TOKENIZER_FILE.fullmatch(name) or _NAMED_TEMPLATE.fullmatch(name))


def processor_files(model: Named) -> dict[str, bytes]:
    """An adapter without any has those of its base."""
    found = {name: file.read_bytes() for name in PROCESSOR_FILES if (file := model.file(name))}
    return processor_files(base) if not found and (base := model.adapted()) else found


@dataclass
class Tokens:
    tokenizer: Any
    new: list[int]  # the ids that this job added
    sentencepiece: bytes | None = None
    processor: dict[str, bytes] = field(default_factory=dict)  # files, which are saved as they came

    @classmethod
    def of_job(
        cls, job: Job, model: Named, config: Any, shares: Sequence[Share], columns: Sequence[str], mapper: Mapper
    ) -> tuple[Self, list[str], list[str]]:
        """A new tokenizer learns from `columns`. Also gives notes and warnings."""
        given, notes, warnings = job.model.tokenizer, list[str](), list[str]()
        if isinstance(given, str) or (given is None and model.has_tokenizer):
            named = replace(model, name=given) if given else model
            tokens = cls(named.tokenizer(), [], named.sentencepiece_model())
        elif model.has_weights or not columns:
            raise InputError(f"{model.name} needs a tokenizer that is already trained. Name one with model.tokenizer.")
        else:
            from scarabs.pretrained.tokenizer.pieces import TooLittleText
            from scarabs.pretrained.tokenizer.training import train_tokenizer

            with tempfile.TemporaryDirectory() as folder:
                learn = partial(train_tokenizer, shares, columns, seed=job.seed, mapper=mapper, folder=Path(folder))
                try:
                    notes = learn(given or TokenizerSettings(vocab_size=4096))
                except TooLittleText as short:
                    if given:
                        raise
                    notes = learn(TokenizerSettings(vocab_size=short.most))
                tokens = cls(Named(folder).tokenizer(), [], Named(folder).sentencepiece_model())
        size, rows = len(tokens.tokenizer), config.get_text_config().vocab_size
        if (model.has_weights or "vocab_size" in job.model.config) and size > rows and not model.adapted():
            raise InputError(
                f"The tokenizer has {size:,} tokens, but the model has rows for {rows:,}. Use the model's own, with "
                "model.add_tokens for new ones; or for a new model leave out model.config.vocab_size."
            )
        if given and model.has_weights and model.has_tokenizer:
            ours = tokens.tokenizer.get_vocab()
            if any(ours.get(text) != number for text, number in model.tokenizer().get_vocab().items()):
                warnings.append(f"model.tokenizer numbers its tokens differently from {model.name}'s own.")
        if config.model_type == "qwen2" and "Qwen2" not in type(tokens.tokenizer).__name__ and given:
            warnings.append(
                "Beside a qwen2 config, AutoTokenizer changes this tokenizer. Load it with PreTrainedTokenizerFast."
            )
        if is_multimodal(config):
            tokens.processor = processor_files(model)
        tokens._add(job)
        return tokens, notes, warnings

    def _add(self, job: Job) -> None:
        from tokenizers import AddedToken

        size, known = len(self.tokenizer), self.tokenizer.get_vocab()
        self.tokenizer.add_tokens(
            [AddedToken(text, normalized=False) for text in job.model.add_tokens if text not in known]
        )
        self.new = list(range(size, len(self.tokenizer)))
        if job.model.config.get("vocab_size", len(self.tokenizer)) < len(self.tokenizer):
            raise InputError("model.config.vocab_size leaves no room for model.add_tokens. Leave it out.")
        self.tokenizer.chat_template = _template(job) or self.tokenizer.chat_template
        if job.model.chat_template or job.model.tokenizer:
            self._drop_processor_template()

    def _drop_processor_template(self) -> None:
        """A processor would prefer it to the tokenizer's, which is the one that the model learns."""
        self.processor.pop("chat_template.json", None)
        settings = json.loads(self.processor.get("processor_config.json", "{}"))
        if settings.pop("chat_template", None):
            self.processor["processor_config.json"] = json.dumps(settings, indent=2).encode()

    def config_keys(self) -> dict[str, Any]:
        """For a new model. A padding id that is also the end's would keep that row from learning."""
        tokenizer = self.tokenizer
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        return ids | {"vocab_size": len(tokenizer)}

    def digest(self) -> str:
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            return fingerprint(tokenizer.get_vocab())
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        return fingerprint(
            [rules["model"], rules["normalizer"], rules["pre_tokenizer"], len(tokenizer), tokenizer.chat_template]
        )

    def save(self, folder: Place) -> None:
        with tempfile.TemporaryDirectory() as local:
            self.tokenizer.save_pretrained(local)
            if self.sentencepiece and not self.new:
                Path(local, "tokenizer.model").write_bytes(self.sentencepiece)
            for name in Place.of(local).sizes():
                (Place.of(local) / name).copy_to(folder / name)
        for name, content in self.processor.items():
            (folder / name).write_bytes(content)

    @classmethod
    def load(cls, folder: Place, new: list[int], as_its_class: bool = False) -> Self:
        """Its own class may know more than its tokenizer.json, such as how to mark a target language."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # Only the small files, since the folder may lie in an object store with the weights.
        with tempfile.TemporaryDirectory() as local, explained(f"the tokenizer in {folder}"):
            for name in filter(is_tokenizer_file, folder.sizes()):
                (folder / name).copy_to(Place.of(local) / name)
            kind = AutoTokenizer if as_its_class else PreTrainedTokenizerFast
            tokenizer = kind.from_pretrained(local, trust_remote_code=False)
            processor = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).exists()}
            return cls(tokenizer, new, Named(local).sentencepiece_model(), processor)


def _template(job: Job) -> str | None:
    """`model.chat_template` is the template itself, or its file."""
    given = job.model.chat_template
    if given is None or "{" in given:
        return given
    try:
        return Place.of(given).read_bytes().decode("utf-8-sig")
    except (OSError, ValueError):
        raise InputError(
            f"model.chat_template is {given}, which is no UTF-8 file. Name one with a Jinja template."
        ) from None
