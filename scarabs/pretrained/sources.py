"""What `model.name` and `model.tokenizer` name: a transformers model type, a hub id or a folder."""

import difflib
import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from scarabs.errors import InputError, quoted, suggestion
from scarabs.job import Job, is_path
from scarabs.pretrained.heads import CAUSAL, SEQ2SEQ, Head
from scarabs.run_folder import PREPROCESSING_FILE
from scarabs.storage import Place

ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OWN_TYPES = {"transformer": "scarabs_transformer"}
_OTHER_WEIGHTS = re.compile(r"(?!training_args).*\.(bin|pth?|ckpt|gguf|h5|msgpack|onnx|incomplete|index\.json)")


def model_folder(name: str) -> Place:
    """A run's folder stands for its model."""
    folder = Place.of(name)
    if not folder.is_folder():
        raise InputError(f"{folder} is not a folder. Name a model's folder, a hub id or a model type such as llama.")
    return folder / "model" if (folder / "model" / PREPROCESSING_FILE).exists() else folder


def longest_sequence(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def settled_length(stated: int | None, limit: int | None, default: int, model: str, key: str = "max_length") -> int:
    if limit and stated and stated > limit:
        raise InputError(
            f"data.{key} is {stated:,}, but {model} takes {limit:,} tokens at most. Lower it, or "
            "for a new model raise model.config.max_position_embeddings."
        )
    return stated or min(limit or default, default)


@contextmanager
def explained(what: str, fix: str = "Check its name and its files") -> Iterator[None]:
    """transformers' and the hub's errors, as one line."""
    from scarabs.models.loading import quietly

    try:
        with quietly():
            yield
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{what} brings its own code. If you trust it, set model.trust_remote_code=true in a job, "
                "or trust_remote_code in a command."
            ) from None
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise
        cause = " ".join(str(error).strip().splitlines()[:2]).rstrip(". ")
        raise InputError(f"Cannot load {what}: {cause}. {fix}.") from None


@dataclass(frozen=True)
class Named:
    name: str
    trusted: bool = False  # whether its own code may run
    head: Head = CAUSAL
    base: str | None = None  # where an adapter's base is now, which a checkpoint may not know

    @property
    def folder(self) -> Place | None:
        return model_folder(self.name) if is_path(self.name) else None

    @property
    def location(self) -> str:
        return str(self.folder or self.name)

    @property
    def model_type(self) -> str | None:
        """What the name stands for, if it is no folder or hub id."""
        from transformers import CONFIG_MAPPING

        self.head.auto_class  # noqa: B018 (registers our own types)
        name = OWN_TYPES.get(self.name, self.name)
        return name if name in CONFIG_MAPPING else None

    @contextmanager
    def located(self) -> Iterator[str]:
        """What `from_pretrained` takes."""
        if self.folder is None:
            yield self.name
            return
        with self.folder.on_disk() as local:
            yield str(local)

    def weight_files(self) -> dict[str, int]:
        sizes = self.folder.sizes() if self.folder else {}
        return {
            name: size
            for name, size in sizes.items()
            if name.endswith(".safetensors") and "optimizer" not in name and "/" not in name
        }

    @property
    def has_weights(self) -> bool:
        """Only a folder with no trace of weights stands for a new model."""
        if self.folder is None:
            return not self.model_type
        names = self.folder.sizes()
        if ADAPTER_FILE in names and ADAPTER_WEIGHTS not in names:
            raise InputError(f"{self.folder} has no {ADAPTER_WEIGHTS}. Copy it again, or convert a pickle to that.")
        if not self.weight_files() and (trace := next(filter(_OTHER_WEIGHTS.fullmatch, names), None)):
            raise InputError(
                f"{self.folder} has {quoted(trace)}, but no weights in safetensors, and a pickle could run code. "
                "Download it again or convert it; or, for a new model, remove that file."
            )
        return bool(self.weight_files())

    def identity(self) -> str:
        """A folder by its weights, which are sampled throughout since they may be very large. Anything else by name."""
        if self.folder is None:
            return self.name
        digest = hashlib.sha256()
        for name, size in sorted(self.weight_files().items()):
            with (self.folder / name).open() as file:
                for start in range(0, size, max(size // 64, 1 << 20)):
                    digest.update(file.read_at(min(1 << 20, size - start), start))
        for name in ("config.json", ADAPTER_FILE):
            digest.update((self.folder / name).read_bytes() if (self.folder / name).exists() else b"")
        return digest.hexdigest()[:16]

    def stamp(self, job: Job) -> str:
        """Changes with the files that the job's preprocessing comes from."""
        given, template = job.model.tokenizer, job.model.chat_template
        folder = (Named(given) if isinstance(given, str) else self).folder
        starts = ("tokenizer", "chat_template", "vocab", "preprocessor")
        files = [folder / name for name in folder.sizes() if name.startswith(starts)] if folder else []
        files += [Place.of(template)] if template and "{" not in template and Place.of(template).exists() else []
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

    def adapted(self) -> "Named | None":
        """The model that an adapter's folder was trained on."""
        if not (self.folder and (self.folder / ADAPTER_FILE).exists()):
            return None
        file = self.folder / ADAPTER_FILE
        with explained(str(file)):
            base = replace(self, name=self.base or str(file.read_json()["base_model_name_or_path"]), base=None)
        is_there = not is_path(base.name) or Place.of(base.name).is_folder()
        if not is_there or self.record().get("base", identity := base.identity()) != identity:
            problem = "whose weights have changed" if is_there else "which is gone"
            raise InputError(
                f"{self.folder} is an adapter for {base.name}, {problem}. "
                f"Restore that, or put the path of a copy or of its checkpoint in {ADAPTER_FILE}."
            )
        return base

    def record(self) -> dict[str, Any]:
        """What scarabs noted in a folder that it wrote."""
        file = self.folder and self.folder / PREPROCESSING_FILE
        return file.read_json() if file and file.exists() else {}

    def over_base(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """An adapter has no config of its own to keep what its job changed in the base's."""
        return self.record().get("config", {}) | overrides

    def config(self, overrides: dict[str, Any]) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        if base := self.adapted():
            return base.config(self.over_base(overrides))
        # Old hub ids, such as t5-small, have no owner.
        if not self.model_type and not {"/", "-"}.intersection(self.name):
            for close in difflib.get_close_matches(self.name.lower(), [*CONFIG_MAPPING, *OWN_TYPES], 1, 0.75):
                raise InputError(
                    f"model.name is {quoted(self.name)}, which is neither a model type nor a folder. "
                    f"Did you mean {close!r}?"
                )
        with self.located() as location, explained(f"the model {self.name}"):
            config = (
                AutoConfig.for_model(self.model_type)
                if self.model_type
                else AutoConfig.from_pretrained(location, trust_remote_code=self.trusted)
            )
        if not self.head.fits(config):
            raise InputError(f"{self.name} is a {config.model_type} model, not {self.head.what}. Name another.")
        if not overrides:
            return config
        known = {
            *config.to_dict(),
            *config.attribute_map,
            *inspect.signature(type(config).__init__).parameters,
            "rope_theta",
            "decoder_start_token_id",
        }
        if unknown := [key for key in overrides if key not in known]:
            raise InputError(
                f"{config.model_type} has no model.config.{unknown[0]}. {suggestion(unknown[0], sorted(known), 'keys')}"
            )
        # A type's defaults are left to the config, which derives some of them from the others.
        stored = {} if self.model_type else config.to_dict()
        stored.pop("layer_types" if "num_hidden_layers" in overrides else "", None)
        if "rope_theta" in overrides and "rope_parameters" in stored:
            stored["rope_parameters"] = (stored["rope_parameters"] or {}) | {"rope_theta": overrides["rope_theta"]}
        with explained("model.config", "Correct it"):
            return type(config).from_dict(
                stored | {config.attribute_map.get(key, key): value for key, value in overrides.items()}
            )

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # Beside some configs, AutoTokenizer rebuilds the tokenizer as that model's own, which changes its ids.
        is_exact = self.head == CAUSAL and self.folder and (self.folder / PREPROCESSING_FILE).exists()
        with self.located() as location, explained(f"the tokenizer of {self.name}"):
            kind = PreTrainedTokenizerFast if is_exact else AutoTokenizer
            tokenizer = kind.from_pretrained(location, trust_remote_code=self.trusted)
        backend = getattr(tokenizer, "backend_tokenizer", None)  # Marian has none, and seq2seq needs no offsets
        if not (backend or self.head == SEQ2SEQ) or len(tokenizer) < 8:
            raise InputError(f"{self.name} has no tokenizer.json. Name a tokenizer with model.tokenizer.")
        if tokenizer.eos_token_id is None and self.head == SEQ2SEQ:
            tokenizer.eos_token = tokenizer.sep_token
        if tokenizer.eos_token_id is None and self.head in (CAUSAL, SEQ2SEQ):
            raise InputError(f"The tokenizer of {self.name} has no end token. Name another with model.tokenizer.")
        if backend:
            backend.no_truncation()
            backend.no_padding()
        return tokenizer

    @property
    def has_tokenizer(self) -> bool:
        if self.folder is None:
            return not self.model_type
        return any(name.startswith(("tokenizer", "vocab")) for name in self.folder.sizes())

    def sentencepiece_model(self) -> bytes | None:
        file = self.folder and self.folder / "tokenizer.model"
        return file.read_bytes() if file and file.exists() else None
