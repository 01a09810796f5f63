"""The 30 classes, each as a model of the zoo. A row gives 0.1.2's keys with their defaults."""

from typing import Any, NamedTuple

from scarabs.core.zoo import ZOO


class Row(NamedTuple):
    zoo: str
    defaults: dict[str, Any]
    options: dict[str, Any] = {}  # noqa: RUF012 (the zoo's settings by which 0.1.2 differs from the paper)


COMMON = {"features": None, "label_names": ["label"], "regularizer": 5e-6}
_UNITS = [64, 64, 64]
_MLP = {"batch_norm": False, "dropout_rates": 0.0}
_PENALISED = {"embedding_dim": 8, "regularizer": 1e-3, "dropout_rates": 0.1}
_FM = {"hidden_dim": 8}
_DEEP = {**_MLP, "embedding_dim": 8, "dnn_hidden_units": _UNITS}
_NFM = {**_MLP, "embedding_size": 8, "mlp_hidden_units": _UNITS}
_DNN = {**_MLP, "embedding_size": 64, "feature_hidden_units": [64, 64], "mlp_hidden_units": [64, 64]}
_CROSS = {**_MLP, **_PENALISED, "num_cross_layers": 3}
_ATTENTIVE = {**_DEEP, "attention_layers": 2, "use_scale": False}
_TOWERS = {**_MLP, "embedding_size": 8, "user_features": [], "user_tower_units": _UNITS, "item_tower_units": _UNITS}

# fmt: off
CLASSES = {
    "CtrWithLR": Row("lr", {}),
    "CtrWithFM": Row("fm", _FM),
    "CtrWithFFM": Row("ffm", _FM),
    "CtrWithFWFM": Row("fwfm", dict(_FM, linear_type="FiLV")),
    "CtrWithFMFM": Row("fmfm", dict(_FM, field_interaction_type="matrixed")),
    "CtrWithHOFM": Row("hofm", dict(_FM, order=3, reuse_embedding=False)),
    "CtrWithAFM": Row("afm", dict(_FM, attention_dim=8, attention_dropout=[0.0, 0.0])),
    "CtrWithNFM": Row("nfm", _NFM, {"plain_products": True}),
    "CtrWithDNN": Row("dnn", _DNN),
    "CtrWithWideDeep": Row("wide_deep", _DEEP, {"crosses": []}),
    "CtrWithDeepFM": Row("deepfm", _DEEP, {"weighted_products": True}),
    "CtrWithPNN": Row("pnn", _DEEP),
    "CtrWithXDeepFM": Row("xdeepfm", dict(_DEEP, cin_layer_units=[16, 16, 16]), {"cin_bias": True}),
    "CtrWithDCN": Row("dcn", dict(_CROSS, dnn_hidden_units=[])),
    "CtrWithDCNV2": Row("dcnv2", dict(
        _CROSS, model_structure="parallel", stacked_dnn_hidden_units=[], parallel_dnn_hidden_units=[],
        use_low_rank_mixture=False, low_rank=32, num_experts=4,
    )),
    "CtrWithEDCN": Row("edcn", dict(
        _MLP, embedding_dim=8, num_cross_layers=8, bridge_type="hadamard_product", use_regulation_module=False,
        temperature=1.0,
    ), {"norm_after_gates": True}),
    "CtrWithAFN": Row("afn", dict(
        _DEEP | _PENALISED, logarithmic_neurons=5, afn_hidden_units=_UNITS, ensemble_dnn=True,
    )),
    "CtrWithAOANet": Row("aoanet", dict(_DEEP, num_interaction_layers=3, num_subspaces=4)),
    "CtrWithAutoInt": Row("autoint", dict(
        _ATTENTIVE | _PENALISED, batch_norm=True, attention_dim=8, num_heads=1, use_residual=True, layer_norm=False,
    ), {"first_order": True}),
    "CtrWithDESTINE": Row("destine", dict(
        _ATTENTIVE, dnn_hidden_units=[], attention_dim=16, num_heads=2, relu_before_att=False,
        residual_mode="each_layer",
    ), {"first_order": True, "linear_unary": True}),
    "CtrWithDeepIM": Row("deepim", dict(_DEEP, im_order=2, im_batch_norm=False)),
    "CtrWithFiBiNET": Row("fibinet", dict(_NFM, reduction_ratio=3.0, bilinear_type="field_interaction")),
    "CtrWithFinalMLP": Row("finalmlp", dict(
        _MLP, embedding_dim=8, mlp1_hidden_units=_UNITS, mlp2_hidden_units=_UNITS, use_fs=True, fs_hidden_units=[64],
        fs1_context=[], fs2_context=[], num_heads=1,
    ), {"last_relu": False}),
    "CtrWithFinalNet": Row("finalnet", dict(
        {"embedding_dim": 8}, batch_norm=False, block_type="2B", use_field_gate=True, block1_hidden_units=_UNITS,
        block2_hidden_units=_UNITS, block1_dropout=0.0, block2_dropout=0.0, residual_type="concat",
    ), {"factor_relu": True}),
    "CtrWithMaskNet": Row("masknet", dict(
        {"embedding_dim": 8}, dropout_rates=0.5, dnn_hidden_units=_UNITS, model_mode="SerialMaskNet",
        parallel_num_blocks=1, parallel_block_dim=64, reduction_ratio=1.0, layernorm=True,
    ), {"masks_after_norm": True}),
    "CtrWithSAM": Row("sam", dict(
        _PENALISED, interaction_type="SAM2E", aggregation="concat", num_interaction_layers=3, use_residual=False,
    )),
    "CtrWithDSSM": Row("dssm", _TOWERS, {"tau": 1.0, "cosine": False}),
    "ClassificationWithDNN": Row("dnn", dict(_DNN, num_labels=None, id2label=None)),
    "RecallWithDCL": Row("dssm", dict(
        _TOWERS, all_bt_coeff=1.0, bt_coeff=0.01, poly_coeff=0.2, a=1.0, polyc=1e-7, degree=4, mom_coeff=5.0,
        momentum=0.1,
    ), {"tau": 1.0}),
    "RecallWithDSSM": Row("dssm", dict(_TOWERS, label_name=None), {"tau": 1.0, "cosine": False}),
}

# The zoo's name for each key that it spells otherwise. Of several, it is the one that the model has.
_ZOO_KEYS = {
    "embedding_dim": "embedding_size", "hidden_dim": "embedding_size", "dropout_rates": "dropout",
    "dnn_hidden_units": "hidden_units", "mlp_hidden_units": "hidden_units", "feature_hidden_units": "field_units",
    "linear_type": "first_order", "field_interaction_type": "pair_weights", "reuse_embedding": "shared",
    "cin_layer_units": "cin_units", "num_cross_layers": "cross_layers", "model_structure": "structure",
    "parallel_dnn_hidden_units": "hidden_units", "stacked_dnn_hidden_units": "stacked_units", "num_experts": "experts",
    "bridge_type": "bridge", "use_regulation_module": "regulation", "temperature": "tau",
    "logarithmic_neurons": "log_neurons", "afn_hidden_units": "afn_units", "ensemble_dnn": "ensemble",
    "num_interaction_layers": "interaction_layers layers", "num_subspaces": "subspaces", "interaction_type": "variant",
    "attention_dim": "attention_size", "num_heads": "heads", "use_scale": "scale", "use_residual": "residual",
    "relu_before_att": "inner_relu", "residual_mode": "residual", "im_order": "order",
    "im_batch_norm": "interaction_norm", "bilinear_type": "bilinear", "mlp1_hidden_units": "hidden_units",
    "mlp2_hidden_units": "second_units", "fs_hidden_units": "gate_units", "fs1_context": "first_context",
    "fs2_context": "second_context", "use_field_gate": "field_gate", "block1_hidden_units": "hidden_units",
    "block2_hidden_units": "second_units", "block1_dropout": "dropout", "residual_type": "residual",
    "model_mode": "structure", "parallel_num_blocks": "blocks", "parallel_block_dim": "block_size",
    "layernorm": "embedding_norm", "user_tower_units": "hidden_units", "item_tower_units": "item_units",
}
_ZOO_VALUES = {
    "FiLV": "field", "FeLV": "feature", "LW": "weight", "matrixed": "matrix", "vectorized": "vector",
    "crossnet_only": "cross_only", "hadamard_product": "product", "pointwise_addition": "sum",
    "attention_pooling": "attention", "each_layer": "each", "last_layer": "last", "field_interaction": "pair",
    "field_all": "all", "field_each": "each", "SerialMaskNet": "serial", "ParallelMaskNet": "parallel",
    "SAM2A": "2a", "SAM2E": "2e", "SAM3A": "3a", "SAM3E": "3e", "concat": "concatenation",
    "weighted_pooling": "weighted", "mean_pooling": "mean", "sum_pooling": "sum",
}
# fmt: on


def zoo_keys(name: str) -> dict[str, str]:
    """For each key of a class that is one of the zoo's settings, that setting."""
    row = CLASSES[name]
    fields = ZOO[row.zoo].settings.model_fields
    return {key: new for key in row.defaults for new in _ZOO_KEYS.get(key, key).split() if new in fields}


def zoo_settings(name: str, keys: dict[str, Any]) -> dict[str, Any]:
    """`model.config` for a class with these keys. It is not checked yet."""
    settings = {new: _ZOO_VALUES.get(str(keys[key]), keys[key]) for key, new in zoo_keys(name).items()}
    if name == "CtrWithAFM":
        _, settings["dropout"] = keys["attention_dropout"]
    elif name == "CtrWithDCNV2":
        settings["low_rank"] = keys["low_rank"] if keys["use_low_rank_mixture"] else None
        if keys["model_structure"] == "stacked":
            settings["hidden_units"] = keys["stacked_dnn_hidden_units"]
    elif name == "CtrWithDESTINE":
        settings["residual"] = settings["residual"] or "none"
    elif name == "CtrWithFinalMLP" and not keys["use_fs"]:
        settings |= {"gate_units": None, "first_context": [], "second_context": []}
    elif name == "CtrWithFinalNet":
        settings["second_units"] = {"1B": [], "2B": keys["block2_hidden_units"]}[keys["block_type"]]
    elif name == "CtrWithMaskNet":
        settings["block_norm"] = keys["layernorm"]
    elif name == "RecallWithDSSM":  # all its units are hidden layers
        settings |= {key: [*settings[key], *settings[key][-1:]] for key in ("hidden_units", "item_units")}
    return settings | CLASSES[name].options
