"""The weights that 0.1.2 and 0.2.0 stored, as those of the zoo's model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scarabs.models.base import TABLE
from scarabs.nova.features import are_of_first_release, keys_by_row

Weights = dict[str, Tensor]
OLD_TABLE = re.compile(r"(.+?)\.(feature_embedding|feature_w)\.(.+)\._embedding\.weight")
_UNUSED = re.compile(r"triu_index|item_tower_embs|[ui]_target_his|bn\..*")

# The start of an old name, and what replaces it. Each name takes the first that matches.
# fmt: off
_RENAMED: dict[str, dict[str, Any]] = {
    "afm": {"attention.0": "attention.linear0", "attention.2": "attention_score", "weight_p": "logit",
            "logitistic_layer": "logit"},
    "afn": {"coefficient_W": "logarithmic.powers", "(log|exp)_batch_norm": r"logarithmic.\1_norm",
            "dense_layer": "hidden"},
    "aoanet": {r"gin_layer.(layers.\d+).W": r"\1.weight", "gin_layer.layers": "layers"},
    "autoint": {r"self_attention.(\d+).W_res": r"layers.\1.residual", r"self_attention.(\d+).layer_norm":
                r"layers.\1.norm", r"self_attention.(\d+)": r"layers.\1.attention", "mlp_layer_out": "deep_logit"},
    "dcn": {r"cross_layer.cross_(\d+)._(weight|bias)(.weight)?": r"cross.\1.\2"},
    "dcnv2": {"crossnet.cross_layers": "cross.layers", r"crossnet.U_list.(\d+)": r"cross.layers.\1.up",
              r"crossnet.V_list.(\d+)": r"cross.layers.\1.down", r"crossnet.C_list.(\d+)": r"cross.layers.\1.within",
              r"crossnet.bias.(\d+)": r"cross.layers.\1.bias", "stacked_dnn": "stacked"},
    "deepim": {"im_layer.bn": "norm", "im_layer.fc": "machine"},
    "destine": {r"self_attns.(\d+).W_res": r"layers.\1.residual", r"self_attns.(\d+).W_unary": r"layers.\1.unary",
                "self_attns": "layers", "W_res": "residual", "attn_out": "logit", "dnn_out": "deep_logit"},
    "dssm": {"(user|item)_tower_layer": r"\1.hidden", "out_(user|item)": r"\1.out"},
    "edcn": {r"cross_layers.(\d+).(weight|bias)(.weight)?": r"cross.\1.\2", "dense_layers": "deep",
             r"regulation_modules.(\d+).bn1": r"norms.\1", r"regulation_modules.(\d+).bn2": r"deep_norms.\1",
             r"bridge_modules.(\d+).concat_pooling.0": r"bridges.\1.dense.linear0",
             r"bridge_modules.(\d+).attention1.0": r"bridges.\1.cross_attention.0.linear0",
             r"bridge_modules.(\d+).attention1.2": r"bridges.\1.cross_attention.1",
             r"bridge_modules.(\d+).attention2.0": r"bridges.\1.deep_attention.0.linear0",
             r"bridge_modules.(\d+).attention2.2": r"bridges.\1.deep_attention.1"},
    "fibinet": {"senet_layer.excitation.0": "senet.reduce", "senet_layer.excitation.2": "senet.expand"},
    "finalmlp": {"mlp1": "first", "mlp2": "second", "fusion_module.w_xy": "fusion.weight",
                 "fusion_module.w_x": "fusion.first", "fusion_module.w_y": "fusion.second",
                 r"fs_module.fs(\d)_gate": lambda found: f"gates.{int(found[1]) - 1}.network.hidden",
                 r"fs_module.fs(\d)_out": lambda found: f"gates.{int(found[1]) - 1}.network.out",
                 r"fs_module.fs(\d)_ctx_bias": lambda found: f"gates.{int(found[1]) - 1}.learnt"},
    "finalnet": {"field_gate.proj_field": "field_gate"},
    "fmfm": {"interaction_weight": "pairs.weight"},
    "fwfm": {"interaction_weight_layer": "pairs", "lw_fifv_felv_layer": "field_vectors"},
    "masknet": {r"mask_net.mask_blocks.(\d+).mask_layer.0": r"blocks.\1.mask.hidden.linear0",
                r"mask_net.mask_blocks.(\d+).mask_layer.2": r"blocks.\1.mask.out",
                r"mask_net.mask_blocks.(\d+).hidden_layer.Linear": r"blocks.\1.linear",
                r"mask_net.mask_blocks.(\d+).hidden_layer.LayerNorm": r"blocks.\1.norm"},
    "sam": {r"block.(layers.\d+).K": r"\1.key", r"block.(layers.\d+).Q": r"\1.residual",
            r"block.(layers.\d+).W": r"\1.utilities", "block.weight": "field_weights.weight"},
    "xdeepfm": {r"cin.cin_layer.layer_(\d+)": lambda found: f"cin.layers.{int(found[1]) - 1}", "cin.fc": "logit",
                "dnn_out": "deep_logit"},
}
_RENAMED_IN_ALL = {"mlp_layer|dnn_layer|dnn|parallel_dnn|mask_net.dnn": "deep", "out|dnn_out": "logit",
                   "logitistic_layer": "intercept", "raw_features.weight": "embedding.dense"}
_RENAMED_WITHIN = {r"hidden_layers\.(\d+)\._linear": r"linear\1", r"hidden_layers\.(\d+)\._bn": r"norm\1",
                   r"\.W_q\.": ".query.", r"\.W_k\.": ".key.", r"\.W_v\.": ".value."}
# fmt: on


def converted(stored: Mapping[str, Tensor], net: Any, zoo_name: str, features: Mapping[str, Any]) -> Weights:
    """`features` are those of the config that `net` was built from. A weight that is missing raises `KeyError`."""
    kept = (name for name in stored if not (OLD_TABLE.fullmatch(name) or _UNUSED.fullmatch(name)))
    weights = {_renamed(name, zoo_name): stored[name] for name in kept}
    weights[TABLE] = _fused_table(stored, net, features)
    if rearrange := _REARRANGED.get(zoo_name):
        rearrange(weights, net)
    if zoo_name == "edcn" and are_of_first_release(features):  # which pooled both sides with its first attention
        for name in [name for name in weights if "cross_attention" in name]:
            weights[name.replace("cross_attention", "deep_attention")] = weights[name]
    shapes = {name: tensor.shape for name, tensor in net.state_dict().items()}
    for name, tensor in weights.items():
        if name in shapes and tensor.numel() == shapes[name].numel():  # 0.1.2 added or joined some axes
            weights[name] = tensor.reshape(shapes[name])
    return weights


def _renamed(name: str, zoo_name: str) -> str:
    rules = [*_RENAMED.get(zoo_name, {}).items(), *_RENAMED_IN_ALL.items()]
    for start, replacement in rules:
        name, count = re.subn(rf"^(?:{start})(?=\.|$)", replacement, name)
        if count:
            break
    for part, replacement in _RENAMED_WITHIN.items():
        name = re.sub(part, replacement, name)
    return name


def _fused_table(stored: Mapping[str, Tensor], net: Any, features: Mapping[str, Any]) -> Tensor:
    """A feature's sets of embeddings stand side by side, and then its first-order weights."""
    sets = defaultdict(list)
    for found in filter(None, map(OLD_TABLE.fullmatch, stored)):
        layer, kind, feature = found.groups()
        sets[feature].append((kind, len(layer), layer, stored[found[0]]))  # the length sorts layer 10 after layer 9
    tables = []
    for feature in (table["column"] for table in net.config.tables):
        whole = torch.cat([tensor for *_, tensor in sorted(sets[feature], key=lambda one: one[:3])], 1)
        vocab = features[feature].get("vocab") or {"": 0}
        if len(vocab) != len(whole):
            raise ValueError(f"{feature!r} has {len(whole):,} rows, and its vocabulary {len(vocab):,} values")
        tables.append(whole[[vocab[key] for key in keys_by_row(vocab)]])
    return torch.cat([torch.zeros_like(tables[0][:1]), *tables])  # row 0 is for padding


def _add_deep_logit(weights: Weights, net: Any) -> None:
    """The sum of two last layers is one layer over both their inputs."""
    first = weights["logit.weight"]
    absent = first.new_zeros(1, net.logit.in_features - first.shape[1])
    weights["logit.weight"] = torch.cat([first, weights.pop("deep_logit.weight", absent)], 1)
    weights["logit.bias"] = weights["logit.bias"] + weights.pop("deep_logit.bias", 0)


def _afn(weights: Weights, net: Any) -> None:
    if net.deep is not None:
        sizes = [net.hidden.output_size, net.deep.output_size]
        weights["logit.weight"], weights["deep_logit.weight"] = weights["logit.weight"].split(sizes, 1)
        weights |= {"deep_logit.bias": torch.zeros(1), "ensemble.weight": torch.ones(2, 1)}


def _autoint(weights: Weights, net: Any) -> None:
    _add_deep_logit(weights, net)
    for at, layer in enumerate(net.layers):
        if layer.residual is not None and layer.residual.in_features == layer.residual.out_features:
            weights[f"layers.{at}.residual.weight"] = torch.eye(layer.residual.in_features)


def _dcnv2(weights: Weights, net: Any) -> None:
    config = net.config
    if config.structure == "stacked":
        for name in [name for name in weights if name.startswith("stacked.")]:
            weights[name.replace("stacked", "deep")] = weights.pop(name)
    if config.low_rank:  # all layers had one gate, and a layer's experts one bias
        gate = torch.cat([weights.pop(f"crossnet.gating.{expert}.weight") for expert in range(config.experts)])
        for at in range(config.cross_layers):
            weights[f"cross.layers.{at}.bias"] = weights[f"cross.layers.{at}.bias"].T.expand(config.experts, -1)
            if config.experts > 1:
                weights[f"cross.layers.{at}.gate.weight"] = gate


def _deepfm(weights: Weights, net: Any) -> None:
    """The last layer also weighed the doubled products and the first-order term."""
    products, deep, first_order = weights["logit.weight"].split([net.width, net.deep.output_size, 1], 1)
    weights |= {"total.mix.weight": 2 * products, "logit.weight": deep}
    for name in weights.keys() & {TABLE, "embedding.dense"}:
        weights[name] = torch.cat([weights[name][:, :-1], weights[name][:, -1:] * first_order], 1)


def _dnn(weights: Weights, net: Any) -> None:
    for name in net.per_field.state_dict():
        _, depth, *norm, tensor = name.split(".")
        layer = f"norm{depth}" if norm else f"linear{depth}"
        parts = [weights.pop(f"feature_mlp_layers.{field['name']}.{layer}.{tensor}") for field in net.config.fields]
        weights[f"per_field.{name}"] = torch.stack(parts) if parts[0].ndim else parts[0]
    if net.outputs == 1:  # of two classes, the zoo keeps the second one's logit
        weights |= {name: weights[name][-1:] for name in ("logit.weight", "logit.bias")}


def _dssm(weights: Weights, net: Any) -> None:
    weights["intercept.bias"] = torch.zeros(1)


def _edcn(weights: Weights, net: Any) -> None:
    for at in range(len(net.gates)):
        weights[f"gates.{at}.gates"] = torch.stack([weights.pop(f"regulation_modules.{at}.g{side}") for side in (1, 2)])


def _fibinet(weights: Weights, net: Any) -> None:
    """Both branches had one bilinear layer. The last field's matrix was never used."""
    names = sorted((name for name in weights if name.startswith("bilinear_layer.")), key=lambda name: (len(name), name))
    matrices = torch.stack([weights.pop(name).T for name in names])[: len(net.plain.weight)]
    weights |= {"plain.weight": matrices, "reweighted.weight": matrices}


def _finalnet(weights: Weights, net: Any) -> None:
    """In the zoo a block is one sequence, with four modules for each layer and then the logit."""
    for name in list(weights):
        if found := re.fullmatch(r"(?:block|fc)([12])\.(?:(layer|norm)\.(\d+)\.)?(.+)", name):
            block = "first" if found[1] == "1" else "second"
            place = 4 * int(found[3]) + (found[2] == "norm") if found[2] else len(getattr(net, block)) - 1
            weights[f"{block}.{place}.{found[4]}"] = weights.pop(name)


def _masknet(weights: Weights, net: Any) -> None:
    for tensor in net.norm.state_dict():
        weights[f"norm.{tensor}"] = torch.stack([weights.pop(f"emb_norm.{at}.{tensor}") for at in range(net.fields)])


def _nfm(weights: Weights, net: Any) -> None:
    weights["logit.bias"] = weights["logit.bias"] + weights.pop("intercept.bias")


_REARRANGED = {"afn": _afn, "autoint": _autoint, "dcnv2": _dcnv2, "deepfm": _deepfm, "destine": _add_deep_logit}
_REARRANGED |= {"dnn": _dnn, "dssm": _dssm, "edcn": _edcn, "fibinet": _fibinet, "finalnet": _finalnet}
_REARRANGED |= {"masknet": _masknet, "nfm": _nfm, "xdeepfm": _add_deep_logit}
