"""The layers that the tabular models share."""

from scarabs.models.layers.attention import SelfAttention
from scarabs.models.layers.crosses import CIN, CrossNetwork, LowRankMixture, VectorCross
from scarabs.models.layers.dropout import Dropout
from scarabs.models.layers.embedding import FieldEmbedding
from scarabs.models.layers.experts import Gate, LabelTowers
from scarabs.models.layers.field_mlp import FieldMLP
from scarabs.models.layers.layer import Layer
from scarabs.models.layers.mlp import MLP, BatchNorm, Tower
from scarabs.models.layers.outputs import Intercept, Logit, Total
from scarabs.models.layers.pairs import (
    Bilinear,
    each_product,
    inner_products,
    pair_count,
    pair_numbers,
    pairwise_products,
    pick,
    symmetric_polynomials,
)
from scarabs.models.layers.table import Table

__all__ = [
    "CIN",
    "MLP",
    "BatchNorm",
    "Bilinear",
    "CrossNetwork",
    "Dropout",
    "FieldEmbedding",
    "FieldMLP",
    "Gate",
    "Intercept",
    "LabelTowers",
    "Layer",
    "Logit",
    "LowRankMixture",
    "SelfAttention",
    "Table",
    "Total",
    "Tower",
    "VectorCross",
    "each_product",
    "inner_products",
    "pair_count",
    "pair_numbers",
    "pairwise_products",
    "pick",
    "symmetric_polynomials",
]
