"""The settings of a tabular model that its other settings switch off."""

from collections.abc import Iterator, Mapping
from typing import Any

from scarabs.core.zoo import ZOO

_OF_HIDDEN_LAYERS = ("dropout", "batch_norm")
# The lists that these two settings apply to, where that is not `hidden_units` alone.
_HIDDEN_LAYERS = {"afn": ("afn_units", "hidden_units"), "shared_bottom": ("hidden_units", "tower_units")}
_ALSO_ELSEWHERE = {"bst": ("dropout",), "nfm": ("dropout", "batch_norm")}  # in the attention, and on the products


def idle_settings(name: str, config: Mapping[str, Any]) -> dict[str, str]:
    """Each setting that the model does not read under this complete config, with the reason."""
    idle: dict[str, str] = {}
    for keys, reason in _switched_off(name, config):
        idle |= {key: reason for key in keys if key not in idle}
    if "hidden_units" in config and (cause := _without_hidden_layers(name, config, idle)):
        idle |= {key: cause for key in _OF_HIDDEN_LAYERS if key not in _ALSO_ELSEWHERE.get(name, ())}
    return idle


def _switched_off(name: str, config: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], str]]:
    if name == "hofm" and config["order"] == 2:
        yield ("shared",), "model.config.order is 2, so there is only one embedding"
    if name == "sam" and not config["variant"].startswith("3"):
        yield ("layers", "residual", "aggregation"), "it belongs to model.config.variant 3a and 3e"
    if name == "wide_deep" and config["crosses"] == []:
        yield ("cross_buckets",), "model.config.crosses is empty"
    if name == "dcnv2" and config["low_rank"] is None:
        yield ("experts",), "only low-rank layers have experts, and model.config.low_rank is unset"
    if name == "dcnv2" and config["structure"] == "cross_only":
        yield ("hidden_units",), "model.config.structure is cross_only, which has no deep network"
    if name == "edcn" and not config["regulation"]:
        yield ("tau",), "model.config.regulation is false, so there are no gates"
    if name == "afn" and not config["ensemble"]:
        yield ("hidden_units",), "model.config.ensemble is false, so the only hidden layers are those of afn_units"
    if name == "masknet" and config["structure"] == "serial":
        reason = "model.config.structure is serial, whose blocks follow hidden_units and have layer norm"
        yield ("blocks", "block_size", "batch_norm"), reason
    if name == "recdcl" and not config["uniformity_weight"]:
        yield ("degree",), "model.config.uniformity_weight is 0"
    if name == "recdcl" and not config["batch_wise_weight"]:
        yield ("momentum",), "model.config.batch_wise_weight is 0"


def _without_hidden_layers(name: str, config: Mapping[str, Any], idle: Mapping[str, str]) -> str | None:
    if name == "dlrm":  # its bottom network always has a layer
        return None
    if name == "dssm" or ZOO[name].group == "retrieval":
        has_hidden = len(config["hidden_units"]) > 1
        return None if has_hidden else "a tower has hidden layers only if model.config.hidden_units has several widths"
    lists = [key for key in _HIDDEN_LAYERS.get(name, ("hidden_units",)) if key not in idle]
    if not lists:
        return idle["hidden_units"]
    if any(config[key] for key in lists):
        return None
    return f"it applies to hidden layers, and model.config.{lists[0]} is empty"
