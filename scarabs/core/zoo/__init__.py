"""The names, papers and settings of the tabular models.

They stand apart from `scarabs.models` so that a job can be checked without importing torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from scarabs.core.errors import InputError, quoted, suggestion
from scarabs.core.settings.base import Settings, parse
from scarabs.core.zoo import needs, settings

MODEL_TYPE_PREFIX = "scarabs_"  # keeps these apart from transformers' own model types


class Pace(NamedTuple):
    """Factors on the default learning rate and `train.embedding_l2`."""

    rate: float = 1.0
    penalty: float = 1.0


# A product of small vectors has no gradient, so a model that reads only products needs a far weaker penalty on them.
# Without a deep network to scale them up, it also needs a higher rate.
PRODUCTS, SHALLOW, TOWERS = Pace(penalty=1e-2), Pace(10, 1e-3), Pace(10 / 3, 1e-3)


@dataclass(frozen=True)
class Entry:
    model: str  # the class, which lies in the module of the model's name
    paper: str
    settings: type[Settings]
    check: Callable[[str, Mapping[str, Any], needs.Fields, needs.Fields], None] | None = None
    group: Literal["ranking", "sequence", "several labels", "retrieval"] = "ranking"
    pace: Pace = Pace()  # noqa: RUF009


def _shallow(model: str, paper: str, kind: type[Settings]) -> Entry:
    return Entry(model, paper, kind, needs.two_fields, pace=SHALLOW)


def _retrieval(model: str, paper: str, kind: type[Settings]) -> Entry:
    return Entry(model, paper, kind, None, "retrieval", TOWERS)


ZOO: dict[str, Entry] = {
    "lr": Entry("LR", "Richardson et al. 2007, Predicting Clicks", Settings, pace=SHALLOW),
    "fm": _shallow("FM", "Rendle 2010, Factorization Machines", settings.Embedded),
    "ffm": _shallow("FFM", "Juan et al. 2016, Field-aware Factorization Machines", settings.Ffm),
    "fwfm": _shallow("FwFM", "Pan et al. 2018, Field-weighted Factorization Machines", settings.FwFm),
    "fmfm": _shallow("FmFM", "Sun et al. 2021, Field-matrixed Factorization Machines", settings.FmFm),
    "hofm": _shallow("HOFM", "Blondel et al. 2016, Higher-Order Factorization Machines", settings.Hofm),
    "afm": _shallow("AFM", "Xiao et al. 2017, Attentional Factorization Machines", settings.Afm),
    "sam": _shallow("SAM", "Cheng and Xue 2021, Looking at CTR Prediction Again", settings.Sam),
    "nfm": Entry(
        "NFM", "He and Chua 2017, Neural Factorization Machines", settings.Mlp, needs.two_fields, pace=PRODUCTS
    ),
    "dnn": Entry("DNN", "Covington et al. 2016, Deep Neural Networks for YouTube Recommendations", settings.Mlp),
    "wide_deep": Entry("WideDeep", "Cheng et al. 2016, Wide & Deep Learning", settings.WideDeep, needs.crosses),
    "deepfm": Entry("DeepFM", "Guo et al. 2017, DeepFM", settings.Mlp),
    "pnn": Entry("PNN", "Qu et al. 2016, Product-based Neural Networks", settings.Pnn),
    "xdeepfm": Entry("XDeepFM", "Lian et al. 2018, xDeepFM", settings.XDeepFm),
    "dcn": Entry("DCN", "Wang et al. 2017, Deep & Cross Network", settings.Dcn),
    "dcnv2": Entry("DCNv2", "Wang et al. 2021, DCN V2", settings.Dcnv2),
    "edcn": Entry("EDCN", "Chen et al. 2021, Enhancing Explicit and Implicit Feature Interactions", settings.Edcn),
    "afn": Entry("AFN", "Cheng et al. 2020, Adaptive Factorization Network", settings.Afn),
    "aoanet": Entry("AOANet", "Lang et al. 2021, Architecture and Operation Adaptive Network", settings.AoaNet),
    "autoint": Entry("AutoInt", "Song et al. 2019, AutoInt", settings.AutoInt),
    "destine": Entry("DESTINE", "Xu et al. 2021, Disentangled Self-Attentive Neural Networks", settings.Attentive),
    "deepim": Entry("DeepIM", "Yu et al. 2020, Deep Interaction Machine", settings.DeepIm),
    "fibinet": Entry("FiBiNET", "Huang et al. 2019, FiBiNET", settings.FiBiNet, needs.two_fields, pace=PRODUCTS),
    "finalmlp": Entry("FinalMLP", "Mao et al. 2023, FinalMLP", settings.FinalMlp, needs.contexts),
    "finalnet": Entry("FinalNet", "Zhu et al. 2023, FINAL: Factorized Interaction Layer", settings.FinalNet),
    "masknet": Entry("MaskNet", "Wang et al. 2021, MaskNet", settings.MaskNet),
    "dssm": Entry("DSSM", "Huang et al. 2013, Deep Structured Semantic Models", settings.Dssm, needs.two_sides),
    "dlrm": Entry(
        "DLRM", "Naumov et al. 2019, Deep Learning Recommendation Model", settings.Dlrm, needs.two_fields, pace=PRODUCTS
    ),
    "din": Entry("DIN", "Zhou et al. 2018, Deep Interest Network", settings.Din, needs.a_history, "sequence"),
    "dien": Entry(
        "DIEN", "Zhou et al. 2019, Deep Interest Evolution Network", settings.Dien, needs.a_history, "sequence"
    ),
    "bst": Entry("BST", "Chen et al. 2019, Behavior Sequence Transformer", settings.Bst, needs.a_history, "sequence"),
    "shared_bottom": Entry("SharedBottom", "Caruana 1997, Multitask Learning", settings.Towers, None, "several labels"),
    "mmoe": Entry("MMoE", "Ma et al. 2018, Multi-gate Mixture-of-Experts", settings.Mmoe, None, "several labels"),
    "ple": Entry("PLE", "Tang et al. 2020, Progressive Layered Extraction", settings.Ple, None, "several labels"),
    "esmm": Entry(
        "ESMM", "Ma et al. 2018, Entire Space Multi-Task Model", settings.Mlp, needs.a_funnel, "several labels"
    ),
    "two_tower": _retrieval("TwoTower", "Yi et al. 2019, Sampling-Bias-Corrected Neural Modeling", settings.TwoTower),
    "bpr": _retrieval("BPR", "Rendle et al. 2009, Bayesian Personalized Ranking", settings.Bpr),
    "recdcl": _retrieval("RecDCL", "Zhang et al. 2024, Dual Contrastive Learning", settings.RecDcl),
}


def complete_config(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """`model.config`, checked and with its defaults filled in."""
    if name not in ZOO:
        raise InputError(f"model.name is {quoted(name)}, which is not a model. {suggestion(name, ZOO, 'models')}")
    return parse(ZOO[name].settings, config, "model.config").model_dump()


def stored_config(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own settings among the keys of a config.json."""
    return complete_config(name, {key: keys[key] for key in ZOO[name].settings.model_fields if key in keys})
