"""The layers that the tabular models share."""

from scarabs.models.layers.embedding import FieldEmbedding, Table
from scarabs.models.layers.interactions import CrossNetwork, pairwise_products
from scarabs.models.layers.mlp import MLP, Logit

__all__ = ["MLP", "CrossNetwork", "FieldEmbedding", "Logit", "Table", "pairwise_products"]
