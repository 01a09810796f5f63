"""What `model.name` and `model.tokenizer` name: a transformers model type, a hub id or a folder."""

import difflib
import hashlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from scarabs.core import checksums
from scarabs.core.errors import InputError, TrainingError, disk_errors, quoted, suggestion
from scarabs.core.job import Job, is_path
from scarabs.core.node_copies import kept
from scarabs.core.storage import Place
from scarabs.pretrained.heads import CAUSAL, SEQ2SEQ, Head
from scarabs.pretrained.multimodal import multimodal_class
from scarabs.training.model_folder import PREPROCESSING_FILE, TOKENIZER_FILE, WEIGHTS_INDEX

ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEPT_FOLDER = "base"  # in a run's folder, for the models that its own cannot do without
LOCAL_IDENTITY = re.compile(r"[0-9a-f]{16}")
CHANGED_BASE = re.compile(r"changed-[0-9a-f]{16}")  # beside the kept models
GENERATION_FILE = "generation_config.json"
OWN_TYPES = {"transformer": "scarabs_transformer"}
_OTHER_WEIGHTS = re.compile(r"(?!training_args).*\.(bin|pth?|ckpt|gguf|h5|msgpack|onnx|incomplete|index\.json)")
# What transformers reads beside the weights. The folder may hold anything else too, such as data.
SMALL_FILE = re.compile(
    r"[^/]*(config\.json|\.safetensors\.index\.json|\.py|\.model|\.tiktoken)|(tokenizer|chat_template|vocab|preprocessor).*"
    rf"|merges\.txt|bpe\.codes|additional_chat_templates/.*|{PREPROCESSING_FILE}|{TOKENIZER_FILE.pattern}"
)
_SMALL_BYTES = 16 << 20  # a model's own code may read any file
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_CONVERT = "If you trust it, load it in transformers, call save_pretrained, and name that folder."
_remote_digests: dict[str, Any] = {}  # of the weights in an object store, by their folder and their stamps


def model_folder(name: str) -> Place:
    """A run's folder stands for its model."""
    folder = Place.of(name)
    if not folder.is_folder():
        raise InputError(f"{folder} is not a folder. Name a model's folder, a hub id or a model type such as llama.")
    is_run = any((folder / "model" / mark).exists() for mark in (PREPROCESSING_FILE, checksums.CHECKSUMS_FILE))
    return folder / "model" if is_run else folder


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
    from scarabs.models.loading import quietly, raise_if_machines_fault

    try:
        with quietly(), _without_conversion():
            yield
    except (InputError, TrainingError):
        raise
    except Exception as error:
        raise_if_machines_fault(error, what)
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{what} brings its own code. If you trust it, set model.trust_remote_code=true in a job, "
                "or trust_remote_code in a command."
            ) from None
        if "cannot be loaded with `safetensors`" in str(error):
            raise InputError(
                f"Cannot load {what}: no weights in safetensors were found, and a pickle could run code. If the hub "
                f"can be reached, it has none. {_CONVERT}"
            ) from None
        cause = " ".join(str(error).strip().splitlines()[:2]).rstrip(". ")
        raise InputError(f"Cannot load {what}: {cause}. {fix}.") from None


@contextmanager
def _without_conversion() -> Iterator[None]:
    """For a hub model without safetensors, transformers would send its name and the user's token to a converter."""
    before, os.environ[_NO_CONVERSION] = os.environ.get(_NO_CONVERSION), "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_NO_CONVERSION, None)
        else:
            os.environ[_NO_CONVERSION] = before


@dataclass(frozen=True)
class Named:
    name: str
    trusted: bool = False  # whether its own code may run
    head: Head = CAUSAL
    base: str | None = None  # where an adapter's base is now, which a checkpoint may not know
    revisions: Mapping[str, str] = field(default_factory=dict)  # by hub id: of the model, and of a tokenizer beside it
    downloaded_from: Place | None = None
    on_original_base: bool = False  # whether an adapter that was trained on a 4-bit base goes on the unquantised one

    @property
    def revision(self) -> str | None:
        return self.revisions.get(self.name)

    @property
    def is_on_hub(self) -> bool:
        return not is_path(self.name) and not self.model_type

    def hub_commit(self) -> str | None:
        """What its revision stands for at present, asked of the hub or else of its cache."""
        if not self.is_on_hub:
            return None
        from transformers.utils.hub import resolve_revision

        # Where that fails, so does loading, which gives the reason.
        return getattr(resolve_revision(self.name, self.revision), "resolved", None)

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
    def located(self, with_weights: bool = False) -> Iterator[str]:
        """What `from_pretrained` takes. From an object store, only the files that it reads are downloaded."""
        if (folder := self.folder) is None or folder.is_local:
            yield folder.path if folder else self.name
            return
        with ExitStack() as stack:
            with disk_errors(f"{folder} or its copy in the temporary folder"):
                needed = {name for name, size in folder.sizes().items() if _is_small(name, size)}
                if with_weights:
                    needed |= {*self.weight_files(), *(checksums.read_checksums(folder) or {}).get("files", ())}
                local = stack.enter_context(kept(folder.on_disk(needed.__contains__)))
            yield str(local)

    def require_weights(self) -> None:
        if not self.has_weights:
            raise InputError(f"{self.name} has no weights. Name a trained model's folder, or a hub id.")

    def refuse_pickled_on_hub(self) -> None:
        """Before anything is downloaded or prepared."""
        if not self.is_on_hub:
            return
        from huggingface_hub import HfApi

        names: list[str] = []
        with suppress(Exception):  # loading gives the reason, or finds the model in the cache
            names = [name for name in HfApi().list_repo_files(self.name, revision=self.revision) if "/" not in name]
        pickles = list(filter(_OTHER_WEIGHTS.fullmatch, names))
        if pickles and not any(name.endswith(".safetensors") for name in names):
            raise InputError(
                f"{self.name} has {quoted(pickles[0])}, but no weights in safetensors, and a pickle could run code. "
                f"{_CONVERT}"
            )

    def file(self, name: str) -> Place | None:
        """One of the model's files, if it has that. A hub model's is downloaded."""
        if self.folder:
            return self.folder / name if (self.folder / name).exists() else None
        if not self.is_on_hub:
            return None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with explained(f"{name} of {self.name}"), suppress(EntryNotFoundError):
            return Place.of(hf_hub_download(self.name, name, revision=self.revision))
        return None

    def shards(self) -> list[Place]:
        """The files that transformers reads the weights from."""
        if whole := self.file("model.safetensors"):
            return [whole]
        index = self.file(WEIGHTS_INDEX)
        names = sorted(set(index.read_json()["weight_map"].values())) if index else []
        return [file for name in names if (file := self.file(name))]

    def weight_files(self) -> dict[str, int]:
        sizes = self.folder.sizes() if self.folder else {}
        return {name: size for name, size in sizes.items() if _is_weights(name)}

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
        digest = _sampled_weights(self.folder)
        for name in ("config.json", ADAPTER_FILE):
            digest.update((self.folder / name).read_bytes() if (self.folder / name).exists() else b"")
        return digest.hexdigest()[:16]

    def has_identity(self, identity: str | None) -> bool:
        """Any model that exists has the identity `None`."""
        exists = not is_path(self.name) or Place.of(self.name).is_folder()
        return exists and (identity is None or self.identity() == identity)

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
        file, record = self.folder / ADAPTER_FILE, self.record()
        with explained(str(file)):
            settings = file.read_json()
            name = self.folder.beside(str(settings["base_model_name_or_path"]))
        noted = (checksums.read_checksums(self.folder) or {}).get("adapts", {})
        identity = record.get("base", noted.get("identity"))
        parent, _, last = name.rpartition("/")
        if identity and CHANGED_BASE.fullmatch(last):  # which is for peft, and lies beside the original
            name = self.folder.beside(f"{parent}/{identity}") if LOCAL_IDENTITY.fullmatch(identity) else identity
        original = [self.folder.beside(record["start"])] if record.get("start") else []
        if base := self.find_base(identity, [self.base or name, *original]):
            revision = settings.get("revision") or noted.get("commit")
            return replace(base, revisions={**self.revisions, base.name: revision}) if revision else base
        problem = "whose weights have changed" if Named(self.base or name).has_identity(None) else "which is gone"
        raise InputError(
            f"{self.downloaded_from or self.folder} is an adapter for {self.base or name}, {problem}. "
            f"Restore that, or put the path of a copy or of its checkpoint in {ADAPTER_FILE}."
        )

    def has_quantized_base(self) -> bool:
        """Whether it is an adapter that was trained on a 4-bit base, and has learnt to make up for its errors."""
        base = self.adapted()
        return bool(base and (self.quantizes_its_base() or base.has_quantized_base()))

    def quantizes_its_base(self) -> bool:
        return bool(self.record().get("quantize")) and not self.on_original_base

    def bytes_of_weights(self) -> int:
        """Of its files, or of those of an adapter's base."""
        if base := self.adapted():
            return base.bytes_of_weights()
        if self.folder:
            return sum(self.weight_files().values())
        return sum(os.path.getsize(file.path) for file in self.shards())

    def find_base(self, identity: str | None, names: Sequence[str]) -> "Named | None":
        """The model with this identity: as the run that this folder lies in keeps it, or else under one of `names`."""
        folder = self.downloaded_from or self.folder
        if folder and identity and LOCAL_IDENTITY.fullmatch(identity):
            parent = folder.resolved().parent
            run = parent.parent if parent.name in ("checkpoints", KEPT_FOLDER) else parent
            names = [str(run / KEPT_FOLDER / identity), *names]
        candidates = (replace(self, name=name, base=None, downloaded_from=None) for name in dict.fromkeys(names))
        return next((base for base in candidates if base.has_identity(identity)), None)

    def verify(self, with_weights: bool = True) -> None:
        """Refuse a folder that differs from its checksums, or an adapter whose base does."""
        self.verify_own_files(with_weights)
        if base := self.adapted():
            base.verify(with_weights)

    def verify_own_files(self, with_weights: bool = True) -> None:
        folder = self.folder
        if folder and with_weights and (folder / checksums.CHECKSUMS_FILE).exists():
            with self.located(with_weights=True) as local:  # within `keeping_copies`, loading takes the same download
                checksums.verify_download(folder, Place.of(local))
        elif folder:
            checksums.verify(folder, with_weights=False)

    def record(self) -> dict[str, Any]:
        """What scarabs noted in a folder that it wrote."""
        file = self.folder and self.folder / PREPROCESSING_FILE
        if not (file and file.exists()):
            return {}
        try:
            return file.read_json()
        except ValueError:
            raise InputError(f"{file} is damaged. Copy the whole folder again.") from None

    def over_base(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """An adapter has no config of its own to keep what its job changed in the base's."""
        return self.record().get("config", {}) | overrides

    def config(self, overrides: dict[str, Any]) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        if base := self.adapted():
            return base.config(self.over_base(overrides))
        # Old hub ids, such as t5-small, have no owner.
        is_bare_word = not self.model_type and not {"/", "-"}.intersection(self.name)
        if is_bare_word and (
            close := difflib.get_close_matches(self.name.lower(), [*CONFIG_MAPPING, *OWN_TYPES], 1, 0.75)
        ):
            raise InputError(
                f"model.name is {quoted(self.name)}, which is neither a model type nor a folder. "
                f"Did you mean {close[0]!r}?"
            )
        with self.located() as location, explained(f"the model {self.name}"):
            config = (
                AutoConfig.for_model(self.model_type)
                if self.model_type
                else AutoConfig.from_pretrained(location, revision=self.revision, trust_remote_code=self.trusted)
            )
        if not (self.head.fits(config) or (self.multimodal_class(config) and self.has_weights)):
            raise InputError(f"{self.name} is a {config.model_type} model, not {self.head.what}. Name another.")
        if not overrides:
            return config
        known = {
            *config.to_dict(),
            *config.attribute_map,
            *inspect.signature(type(config).__init__).parameters,
            "rope_theta",
            "num_labels",
            "torch_dtype",
            "decoder_start_token_id",
        }
        if unknown := [key for key in overrides if key not in known]:
            raise InputError(
                f"{config.model_type} has no model.config.{unknown[0]}. {suggestion(unknown[0], sorted(known), 'keys')}"
            )
        # A type's defaults are left to the config, which derives some of them from the others.
        stored = {} if self.model_type else config.to_dict()
        for key in config.sub_configs.keys() & overrides.keys() & stored.keys():
            if isinstance(overrides[key], Mapping) and stored[key]:  # what it leaves out stays as it is
                overrides = overrides | {key: _laid_over(stored[key], overrides[key])}
        with explained("model.config", "Correct it"):
            renamed = {config.attribute_map.get(key, key): value for key, value in overrides.items()}
            return type(config).from_dict(_laid_over(stored, renamed))

    def multimodal_class(self, config: Any) -> Any | None:
        return multimodal_class(config) if self.head == CAUSAL else None

    def stop_tokens(self) -> list[int]:
        """Those at which its own settings end an answer."""
        from transformers import GenerationConfig

        if (base := self.adapted()) and not self.file(GENERATION_FILE):
            return base.stop_tokens()
        with self.located() as location, explained(f"the model {self.name}"):
            try:
                stops = GenerationConfig.from_pretrained(location, revision=self.revision).eos_token_id
            except OSError:  # it has no such file
                stops = getattr(self.config({}).get_text_config(), "eos_token_id", None)
        return [] if stops is None else stops if isinstance(stops, list) else [stops]

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if not self._has_own_tokenizer and (base := self.adapted()):
            return base.tokenizer()
        # Beside some configs, AutoTokenizer rebuilds the tokenizer as that model's own, which changes its ids.
        is_exact = self.head == CAUSAL and self.folder and (self.folder / PREPROCESSING_FILE).exists()
        with self.located() as location, explained(f"the tokenizer of {self.name}"):
            kind = PreTrainedTokenizerFast if is_exact else AutoTokenizer
            tokenizer = kind.from_pretrained(location, revision=self.revision, trust_remote_code=self.trusted)
        backend = getattr(tokenizer, "backend_tokenizer", None)  # Marian has none, and seq2seq needs no offsets
        if not (backend or self.head == SEQ2SEQ) or len(tokenizer) < 8:
            raise InputError(f"{self.name} has no tokenizer.json. Name a tokenizer with model.tokenizer.")
        if tokenizer.eos_token_id is None and self.head == SEQ2SEQ:
            tokenizer.eos_token = tokenizer.sep_token
        if tokenizer.eos_token_id is None and self.head in (CAUSAL, SEQ2SEQ):
            raise InputError(f"The tokenizer of {self.name} has no end token. Name another with model.tokenizer.")
        if self.head == CAUSAL and not tokenizer.chat_template:
            tokenizer.chat_template = self._processor_template()
        if backend:
            backend.no_truncation()
            backend.no_padding()
        return tokenizer

    def _processor_template(self) -> str | None:
        """A multimodal model may keep its chat template where only its processor looks."""
        for name in ("chat_template.json", "processor_config.json"):
            with explained(f"{name} of {self.name}"):
                if (file := self.file(name)) and (template := file.read_json().get("chat_template")):
                    return template
        return None

    @property
    def has_tokenizer(self) -> bool:
        return self._has_own_tokenizer or bool((base := self.adapted()) and base.has_tokenizer)

    @property
    def _has_own_tokenizer(self) -> bool:
        if self.folder is None:
            return not self.model_type
        return any(name.startswith(("tokenizer", "vocab")) for name in self.folder.sizes())

    def sentencepiece_model(self) -> bytes | None:
        file = self.folder and self.folder / "tokenizer.model"
        return file.read_bytes() if file and file.exists() else None


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors") and "optimizer" not in name and "/" not in name


def _is_small(name: str, size: int) -> bool:
    is_weights = name.endswith(".safetensors") or _OTHER_WEIGHTS.fullmatch(name)
    return bool(SMALL_FILE.fullmatch(name)) or ("/" not in name and size <= _SMALL_BYTES and not is_weights)


def _sampled_weights(folder: Place) -> Any:
    """A digest that can be continued. A run asks many times, and in an object store each sample is a download."""
    stamps = {name: stamp for name, stamp in folder.stamps().items() if _is_weights(name)}
    if (key := f"{folder} {stamps}") in _remote_digests:
        return _remote_digests[key].copy()
    digest = hashlib.sha256()
    for name, (size, _) in stamps.items():
        with (folder / name).open() as file:
            for start in range(0, size, max(size // 64, 1 << 20)):
                digest.update(file.read_at(min(1 << 20, size - start), start))
    if not folder.is_local:
        _remote_digests[key] = digest.copy()
    return digest


def _laid_over(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config with other entries, and without those that were derived from the old ones."""
    entries = dict(stored)
    if "num_hidden_layers" in overrides:
        entries.pop("layer_types", None)
    if "rope_theta" in overrides and "rope_parameters" in entries:
        entries["rope_parameters"] = (entries["rope_parameters"] or {}) | {"rope_theta": overrides["rope_theta"]}
    return entries | dict(overrides)
