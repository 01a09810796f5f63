"""The files in which sentence-transformers says how an encoder's token states become one vector for a text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from scarabs.core.checksums import file_checksum
from scarabs.core.errors import InputError, quoted
from scarabs.core.storage import Place
from scarabs.pretrained.named import Named, explained
from scarabs.training.model_folder import SENTENCE_FILE

MODULES_FILE, MODEL_FILE = "modules.json", "config_sentence_transformers.json"
# Early releases named this file after the encoder's type.
_ENCODER_FILES = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
]
# Each way of pooling with its flag, in the order in which the flags join their vectors.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_LAYER_KEYS = {
    "Dense": ("in_features", "out_features", "bias", "activation_function"),
    "LayerNorm": ("dimension",),
    "Normalize": (),
}
_ENCODER_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs")
# The values at which further keys change nothing.
_USUAL_OF_LAYER = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_USUAL_OF_ENCODER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_TORCH_ACTIVATION = re.compile(r"torch\.nn\.(modules\.activation\.\w+|modules\.linear\.Identity)")


@dataclass(frozen=True)
class SentenceModules:
    """All but the encoder and the weights, as JSON values. The defaults are those for a plain encoder."""

    pooling: list[str] = field(default_factory=lambda: ["mean"])  # the vectors of several are joined
    pools_prompt: bool = True
    # After the pooling, each with its `kind`, its `path` in a model's folder and its `config`.
    layers: list[dict[str, Any]] = field(default_factory=list)
    normalizes: bool = True  # at the very end
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    lower_case: bool = False
    truncate_dim: int | None = None

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "", "")

    def search_prompts(self) -> tuple[str, str]:
        """For queries and for documents. Both are empty if the model does not tell them apart."""
        for_documents = (self.prompts.get(name) for name in ("document", "passage", "corpus"))
        return self.prompts.get("query", ""), next(filter(None, for_documents), "")

    def summary(self) -> str:
        ending = ["Normalize"] if self.normalizes else []
        return ", ".join([" + ".join(self.pooling), *(layer["kind"] for layer in self.layers), *ending])


def module_checksums(model: Named) -> dict[str, str]:
    """Of these files in a model's folder, since its identity covers only the encoder."""
    if not (folder := model.folder):
        return {}
    return {name: file_checksum(folder / name) for name in filter(SENTENCE_FILE.fullmatch, folder.sizes())}


def _read_json(model: Named, name: str) -> Any:
    if not (file := model.file(name)):
        return {}
    with explained(f"{name} of {model.name}"):
        return file.read_json()


def _unsupported(model: Named, what: str) -> InputError:
    return InputError(
        f"{model.name} has {what}, which scarabs cannot follow. Name another model, or a copy of this one without its "
        f"{MODULES_FILE}, which is then a plain encoder."
    )


def _refuse_other_keys(model: Named, file: str, config: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if value and value != usual.get(key):
            raise _unsupported(model, f"{quoted(key)} in its {file}")


def _kind_of(module: Mapping[str, Any]) -> str:
    """The library's own classes have moved between its packages. Any other class keeps its whole name."""
    is_built_in = module["type"].startswith("sentence_transformers.")
    return module["type"].rpartition(".")[2] if is_built_in else module["type"]


def read_modules(model: Named) -> tuple[SentenceModules, int | None] | None:
    """With any `max_seq_length` that its files state. `None` for a model that is no sentence encoder."""
    listed = _read_json(model, MODULES_FILE)
    settings = _read_json(model, MODEL_FILE) if listed else {}
    if not listed or settings.get("model_type") == "CrossEncoder":
        return None
    with explained(f"the modules of {model.name}"):
        kinds = list(map(_kind_of, listed))
        for place, kind in enumerate(kinds):
            if kind not in (["Transformer"], ["Pooling"], _LAYER_KEYS)[min(place, 2)]:
                raise _unsupported(model, f"the module {quoted(kind)} at place {place} of its {MODULES_FILE}")
        if len(listed) < 2 or listed[0]["path"]:
            raise _unsupported(model, "no Pooling module, or its encoder in a subfolder")
        encoder = _read_encoder(model)
        pooling, pools_prompt = _read_pooling(model, listed[1]["path"])
        layers = [_read_layer(model, module) for module in listed[2:]]
        normalizes = kinds[-1] == "Normalize"
        modules = SentenceModules(
            pooling=pooling,
            pools_prompt=pools_prompt,
            layers=layers[:-1] if normalizes else layers,
            normalizes=normalizes,
            prompts={name: text or "" for name, text in (settings.get("prompts") or {}).items()},
            default_prompt_name=settings.get("default_prompt_name"),
            lower_case=bool(encoder.get("do_lower_case")),
            truncate_dim=settings.get("truncate_dim"),
        )
    return modules, encoder.get("max_seq_length")


def _read_encoder(model: Named) -> dict[str, Any]:
    for file in _ENCODER_FILES:
        if config := _read_json(model, file):
            others = {key: value for key, value in config.items() if key not in _ENCODER_KEYS}
            _refuse_other_keys(model, file, others, _USUAL_OF_ENCODER)
            return config
    return {}


def _read_pooling(model: Named, path: str) -> tuple[list[str], bool]:
    file = f"{path}/config.json"
    if not (config := _read_json(model, file)):
        raise InputError(f"{model.name} lacks {file}, which says how it pools. Copy the whole folder again.")
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else stated
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS]:
        raise _unsupported(model, f"the pooling {quoted(unknown[0])}")
    return modes, config.get("include_prompt", True)


def _read_layer(model: Named, module: Mapping[str, Any]) -> dict[str, Any]:
    kind, file = _kind_of(module), f"{module['path']}/config.json"
    stored = _read_json(model, file)
    config = {key: stored.pop(key) for key in _LAYER_KEYS[kind] if key in stored}
    _refuse_other_keys(model, file, stored, _USUAL_OF_LAYER)
    if kind == "Dense":
        activation = config.setdefault("activation_function", "torch.nn.modules.activation.Tanh")
        if not _TORCH_ACTIVATION.fullmatch(activation):
            raise _unsupported(model, f"the activation {quoted(activation)} in its {file}")
    if not re.fullmatch(rf"\d+_{kind}", module["path"]):
        raise _unsupported(model, f"a {kind} module in the folder {quoted(module['path'])}")
    if kind != "Normalize" and not (config and model.file(weights_file(module))):
        raise InputError(
            f"{model.name} lacks {file} or {weights_file(module)}. Copy the whole folder again, or if the weights "
            "are a pickle, load the model in sentence-transformers and save it anew."
        )
    return {"kind": kind, "path": module["path"], "config": config}


def weights_file(layer: Mapping[str, Any]) -> str:
    return f"{layer['path']}/model.safetensors"


def refuse_cross_encoder_modules(model: Named) -> None:
    """A `CrossEncoder` may score by modules or a prompt of its own, which transformers' classifier would lose."""
    settings = _read_json(model, MODEL_FILE)
    if settings.get("model_type") != "CrossEncoder":
        return
    if further := list(map(_kind_of, _read_json(model, MODULES_FILE)))[1:]:
        raise _unsupported(model, f"the module {quoted(further[-1])} for its scores")
    if (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        raise _unsupported(model, "a default prompt for its pairs")
    if "message" in _read_json(model, _ENCODER_FILES[0]).get("modality_config", {}):
        raise _unsupported(model, "a chat template for its pairs")


def write_modules(modules: SentenceModules, folder: Place, width: int, max_length: int) -> None:
    """Under the names and keys that early releases of sentence-transformers read too. `width` is the encoder's."""
    configs: dict[str, tuple[str, Any]] = {"": ("Transformer", None)}
    configs["1_Pooling"] = ("Pooling", _pooling_config(modules, width))
    configs |= {layer["path"]: (layer["kind"], layer["config"]) for layer in modules.layers}
    if modules.normalizes:
        configs[f"{len(configs)}_Normalize"] = ("Normalize", None)
    listed = []
    for place, (path, (kind, config)) in enumerate(configs.items()):
        listed.append({"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / path / "config.json").write_json(config)
    (folder / MODULES_FILE).write_json(listed)
    (folder / _ENCODER_FILES[0]).write_json({"max_seq_length": max_length, "do_lower_case": modules.lower_case})
    settings: dict[str, Any] = {
        "prompts": dict(modules.prompts),
        "default_prompt_name": modules.default_prompt_name,
        "similarity_fn_name": "cosine",  # which the towers are trained by
    }
    if for_documents := modules.search_prompts()[1]:
        settings["prompts"]["document"] = for_documents  # where `encode_document` looks
    if modules.truncate_dim:
        settings["truncate_dim"] = modules.truncate_dim
    (folder / MODEL_FILE).write_json(settings)


def _pooling_config(modules: SentenceModules, width: int) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": width, "include_prompt": modules.pools_prompt}
    flags_can_say_it = modules.pooling == [mode for mode in _POOLING_FLAGS if mode in modules.pooling]
    if flags_can_say_it:
        return config | {flag: mode in modules.pooling for mode, flag in _POOLING_FLAGS.items()}
    return config | {"pooling_mode": modules.pooling}
