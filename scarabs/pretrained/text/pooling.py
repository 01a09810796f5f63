"""From an encoder's token states to one vector for each text, as sentence-transformers computes it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from scarabs.core.errors import InputError
from scarabs.models.loading import save_model
from scarabs.pretrained.named import Named, explained
from scarabs.pretrained.text.sentence_files import SentenceModules, weights_file


def pooled(states: Tensor, mask: Tensor, modes: Sequence[str]) -> Tensor:
    """`states` is (texts, tokens, width), padded on the right. `mask` has 1 for the tokens that count."""
    return torch.cat([_pooled_by(mode, states.float(), mask) for mode in modes], 1)


def _pooled_by(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    texts = torch.arange(len(states), device=states.device)
    positions = torch.arange(1, states.shape[1] + 1, device=states.device)
    if mode == "cls":
        return states[texts, mask.argmax(1)]
    if mode == "lasttoken":
        return states[texts, (mask * positions).argmax(1)]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -1e9).amax(1)
    weights = (mask * positions if mode == "weightedmean" else mask)[..., None]
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


def _built(layer: Mapping[str, Any]) -> nn.Module:
    """Its weights have the names that sentence-transformers gives them."""
    config = layer["config"]
    if layer["kind"] == "Normalize":
        return _Normalize()
    if layer["kind"] == "LayerNorm":
        return nn.Sequential(OrderedDict(norm=nn.LayerNorm(config["dimension"])))
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    activation = getattr(nn, config["activation_function"].rpartition(".")[2])
    return nn.Sequential(OrderedDict(linear=linear, activation=activation()))


class EncoderWithLayers(nn.Module):
    """An encoder, its pooling and the layers after that. They train as one model, and each is saved in its own file."""

    def __init__(self, encoder: Any, modules: SentenceModules, source: Named) -> None:
        """The layers get their weights from the files of `source`."""
        super().__init__()
        self.encoder, self.pooling, self.layers = encoder, modules.pooling, nn.Sequential()
        self.files: dict[str, nn.Module] = {}
        for layer in modules.layers:
            with explained(f"{layer['path']} of {source.name}"):
                self.layers.append(built := _built(layer))
                if layer["kind"] == "Normalize":
                    continue
                if not (file := source.file(weights_file(layer))):
                    raise InputError(f"{source.name} lacks {weights_file(layer)}. Copy the whole folder again.")
                built.load_state_dict(safetensors.torch.load(file.read_bytes()))
            self.files[weights_file(layer)] = built
        self.train(encoder.training)

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    def forward(self, pooling_mask: Tensor, **inputs: Tensor) -> Tensor:
        vectors = pooled(self.encoder(**inputs)[0], pooling_mask, self.pooling)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.layers(vectors)

    def save_pretrained(self, folder: Path) -> None:
        save_model(self.encoder, folder)
        for name, layer in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            safetensors.torch.save_file(layer.state_dict(), folder / name, {"format": "pt"})
