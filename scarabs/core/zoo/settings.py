"""What `model.config` may say for each model. `scarabs models NAME` prints the descriptions.

transformers removes its generation settings from a config, so no key here may be `temperature` or `top_k`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names, NonNegative, Positive, Rate, Settings

Units = list[Count]
SomeUnits = Annotated[Units, Field(min_length=1)]
DEEP = [400, 400, 400]


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def _must_divide(settings: Settings, parts: str, whole: str, size: int) -> None:
    if size % (count := getattr(settings, parts)):
        raise InputError(f"model.config.{parts} is {count}, which does not divide {whole} ({size}). Change one.")


class Embedded(Settings):
    embedding_size: Count = key(10, "The width of each field's vector")


class Mlp(Embedded):
    hidden_units: Units = key(DEEP, "The width of each hidden layer")
    dropout: Rate = key(0.0, "After each hidden layer")
    batch_norm: bool = key(False, "Before each activation")


class Ffm(Embedded):
    embedding_size: Count = key(4, "The width of a field's vector for each other field")


class FwFm(Embedded):
    first_order: Literal["field", "feature", "weight"] = key(
        "field", "A vector for each field (FiLV), a vector for each value (FeLV), or a weight for each value (LW)"
    )


class FmFm(Embedded):
    pair_weights: Literal["matrix", "vector"] = key("matrix", "What each pair of fields learns; vector gives FvFM")


class Hofm(Embedded):
    order: Annotated[Count, Field(ge=2)] = key(3, "The most fields in one product")
    shared: bool = key(False, "One embedding for all orders")


class Afm(Embedded):
    attention_size: Count = key(16, "The attention network's hidden width")
    dropout: Rate = key(0.0, "On the pooled products")


class WideDeep(Mlp):
    crosses: list[Annotated[Names, Field(min_length=2)]] | None = key(
        None, "Lists of columns to cross. Unset: the 45 pairs with the fewest combinations"
    )
    cross_buckets: Count = key(100_000, "The rows that crosses are hashed to")


class Pnn(Mlp):
    product: Literal["inner", "outer", "both"] = key("inner", "IPNN, OPNN or PNN*")


class XDeepFm(Mlp):
    cin_units: SomeUnits = key([16, 16], "The feature maps of each CIN layer")


class Dcn(Mlp):
    cross_layers: Count = key(3, "The depth of the cross network")


class Dcnv2(Dcn):
    structure: Literal["parallel", "stacked", "stacked_parallel", "cross_only"] = key(
        "parallel", "Whether a deep network stands beside the cross network, above it, both or neither"
    )
    low_rank: Count | None = key(None, "The rank of each expert. Unset: full-rank layers")
    experts: Count = key(4, "In each layer, with low_rank")


class Edcn(Embedded):
    cross_layers: Count = key(3, "The depth of both networks")
    bridge: Literal["product", "sum", "concatenation", "attention"] = key("product", "How a layer's outputs are joined")
    regulation: bool = key(True, "Gate the fields for each network")
    tau: Positive = key(1.0, "The temperature of the gates' softmax")
    dropout: Rate = key(0.0, "After each deep layer")
    batch_norm: bool = key(True, "In each deep layer, and before the gates")


class Afn(Mlp):
    log_neurons: Count = key(64, "The number of cross features to learn")
    afn_units: Units = key([400], "The hidden layers above them")
    ensemble: bool = key(True, "Add a deep network with embeddings of its own (AFN+)")


class AoaNet(Mlp):
    interaction_layers: Count = key(2, "The depth of the interaction network")
    subspaces: Count = key(4, "The vectors that each layer gives")


class Attentive(Mlp):
    hidden_units: Units = key(DEEP, "A deep network beside the attention; [] for none")
    attention_layers: Count = key(2, "The depth of the attention network")
    attention_size: Count = key(32, "Its width, over all heads")
    heads: Count = key(2, "Attention heads")
    scale: bool = key(False, "Divide scores by the root of a head's width")

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        _must_divide(self, "heads", "attention_size", self.attention_size)
        return self


class AutoInt(Attentive):
    layer_norm: bool = key(False, "Before each attention layer's ReLU")


class DeepIm(Mlp):
    order: Count = key(3, "The most fields in one product")
    interaction_norm: bool = key(False, "Batch norm on the products")


class FiBiNet(Mlp):
    reduction_ratio: Positive = key(3.0, "Fields for each hidden unit of SENET")
    bilinear: Literal["all", "each", "pair"] = key(
        "pair", "One matrix for all fields, for each field, or for each pair"
    )


class FinalMlp(Mlp):
    hidden_units: SomeUnits = key([400], "The first stream")
    second_units: SomeUnits = key([100], "The second stream")
    gate_units: Units | None = key([400], "The hidden layers of each stream's gate; null for no gates")
    first_context: Names = key([], "The columns that the first gate reads. None: a learnt vector")
    second_context: Names = key([], "The same for the second gate")
    heads: Count = key(5, "The parts that the bilinear fusion is cut into")

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        for name in ("hidden_units", "second_units"):
            _must_divide(self, "heads", f"the last of {name}", getattr(self, name)[-1])
        if self.gate_units is None and (self.first_context or self.second_context):
            raise InputError("model.config.gate_units is null, so no gate can read a context. Remove one of them.")
        return self


class FinalNet(Mlp):
    hidden_units: SomeUnits = key([400, 400], "The first block")
    second_units: Units = key([400], "The second block; [] for none")
    batch_norm: bool = key(True, "Before each activation")
    field_gate: bool = key(True, "The first block also reads the fields, gated by a mix of them")
    residual: Literal["concatenation", "sum"] = key("concatenation", "How a layer joins its two orders")

    @model_validator(mode="after")
    def _whole_halves(self) -> Self:
        if self.residual == "concatenation" and any(units % 2 for units in (*self.hidden_units, *self.second_units)):
            raise InputError("A FinalNet layer joins two halves, so hidden_units and second_units must be even.")
        return self


class MaskNet(Mlp):
    hidden_units: SomeUnits = key(DEEP, "The layers above parallel blocks, or the serial blocks themselves")
    structure: Literal["parallel", "serial"] = key("parallel", "Blocks side by side, or one on another")
    blocks: Count = key(3, "The number of parallel blocks")
    block_size: Count = key(50, "The width of each")
    reduction_ratio: Positive = key(2.0, "A mask's hidden width over its output's")
    embedding_norm: bool = key(True, "Layer norm on each field's vector")


class Sam(Embedded):
    variant: Literal["2a", "2e", "3a", "3e"] = key("2e", "SAM2 or SAM3, with learnt (a) or multiplied (e) utilities")
    layers: Count = key(1, "The depth of SAM3")
    residual: bool = key(True, "In SAM3")
    aggregation: Literal["concatenation", "weighted", "mean", "sum"] = key("concatenation", "Of SAM3's fields")
    dropout: Rate = key(0.0, "After each layer")


class Dssm(Mlp):
    hidden_units: SomeUnits = key([300, 300, 128], "Each tower; the last is its output")
    user_features: Names = key([], "The columns of the user's tower. The rest are the item's")
    tau: Positive = key(0.1, "The temperature, which divides the cosine")


class Dlrm(Mlp):
    bottom_units: Units = key([64], "The hidden layers that read the dense values")


class Sequential(Mlp):
    hidden_units: Units = key([200, 80], "The width of each hidden layer")
    histories: list[Annotated[Names, Field(min_length=1)]] | None = key(
        None, "Lists of sequences whose steps line up, such as [[items, topics]]. Unset: each history alone"
    )


class Din(Sequential):
    attention_size: Count = key(36, "The hidden width of the activation unit")


class Dien(Sequential):
    auxiliary_weight: NonNegative = key(1.0, "Of the loss for predicting each next item")


class Bst(Sequential):
    hidden_units: Units = key([256, 128, 64], "The width of each hidden layer")
    blocks: Count = key(1, "Transformer blocks")
    heads: Count = key(2, "Attention heads")

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        _must_divide(self, "heads", "embedding_size", self.embedding_size)
        return self


class Towers(Mlp):
    hidden_units: Units = key([400, 400], "The shared layers")
    tower_units: Units = key([64], "The layers of each label")


class Mmoe(Towers):
    hidden_units: SomeUnits = key([200, 100], "The layers of each expert")
    experts: Count = key(4, "Shared by all labels")


class Ple(Mmoe):
    experts: Count = key(2, "Shared by all labels, in each level")
    own_experts: Count = key(1, "Of each label, in each level")
    levels: Count = key(2, "One level gives CGC")


class Retrieval(Mlp):
    embedding_size: Count = key(64, "The width of each field's vector")
    hidden_units: Units = key([], "Each tower; the last is its output. []: the sum of the side's fields")


class TwoTower(Retrieval):
    tau: Positive = key(0.2, "The temperature, which divides the cosine")
    popularity_correction: bool = key(True, "Subtract the log of each item's share of the rows, in the loss")


class Bpr(Retrieval):
    negatives: Count = key(4, "The items drawn from the catalogue for each row")


class RecDcl(Retrieval):
    projector_units: Units = key([], "The layers that the feature-wise losses read through")
    redundancy_weight: NonNegative = key(0.01, "Of the cross-correlations off the diagonal (gamma)")
    uniformity_weight: NonNegative = key(0.2, "Of the polynomial kernel within users and within items (alpha)")
    degree: Count = key(4, "Of that kernel")
    batch_wise_weight: NonNegative = key(5.0, "Of the batch-wise loss (beta)")
    momentum: Rate = key(0.1, "The share of its earlier value in a target vector (tau)")
