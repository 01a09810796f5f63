"""0.1.2's self-attention models, which are `sam`."""

from typing import Any, Literal

from scarabs.core.settings.base import Count, NonNegative, Rate
from scarabs.models.base import TabularModel
from scarabs.models.sam import SAM
from scarabs.nova.config import Keys, NovaConfig
from scarabs.nova.models.base import NovaModel
from scarabs.nova.models.names import Weights, layer, layers


class SamKeys(Keys):
    embedding_dim: Count = 8
    regularizer: NonNegative = 1e-3
    dropout_rates: Rate = 0.1
    interaction_type: Literal["SAM2E", "SAM2A", "SAM3A", "SAM3E"] = "SAM2E"
    aggregation: Literal["concat", "weighted_pooling", "mean_pooling", "sum_pooling"] = "concat"
    num_interaction_layers: Count = 3
    use_residual: bool = False


class CtrWithSAMConfig(NovaConfig):
    model_type = "CtrWithSAM"
    settings = SamKeys


class CtrWithSAM(NovaModel):
    config_class = CtrWithSAMConfig

    def build(self, keys: SamKeys) -> TabularModel:
        aggregation = "concatenation" if keys.aggregation == "concat" else keys.aggregation.removesuffix("_pooling")
        return self.network(
            SAM,
            embedding_size=keys.embedding_dim,
            variant=keys.interaction_type.removeprefix("SAM").lower(),
            layers=keys.num_interaction_layers,
            residual=keys.use_residual,
            aggregation=aggregation,
            dropout=keys.dropout_rates,
        )

    def embedding_deviation(self) -> float:
        """SAM2E's terms are of the fourth order, so the penalty would take smaller vectors to zero for good."""
        return 0.5 if self.keys.interaction_type == "SAM2E" and not self.encoder.old else super().embedding_deviation()

    def weights(self, net: Any) -> Weights:
        found = self.embeddings() | layer("out", net.logit)
        for at, own in enumerate(net.layers):
            found |= layers(f"block.layers.{at}.", K=own.key, Q=own.residual)
            found |= {} if own.utilities is None else {f"block.layers.{at}.W": own.utilities}
        return found | ({"block.weight": net.field_weights.weight.T} if hasattr(net, "field_weights") else {})
