"""Products of fields. Vectors are (batch, fields, width), and pairs i < j run in row-major order."""

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.layers.layer import Layer


def pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2


def pair_numbers(vectors: Tensor) -> tuple[Tensor, Tensor]:
    first, second = torch.triu_indices(vectors.shape[1], vectors.shape[1], 1, device=vectors.device)
    return first, second


def pairwise_products(vectors: Tensor) -> Tensor:
    """The sum of e_i * e_j over pairs, in linear time (Rendle 2010, lemma 3.1): (batch, width)."""
    return 0.5 * (vectors.sum(1).square() - (vectors * vectors).sum(1))


def each_product(vectors: Tensor) -> Tensor:
    """e_i * e_j for each pair: (batch, pairs, width)."""
    first, second = pair_numbers(vectors)
    return pick(vectors, first) * pick(vectors, second)


def inner_products(vectors: Tensor) -> Tensor:
    """<e_i, e_j> for each pair: (batch, pairs)."""
    first, second = pair_numbers(vectors)
    return torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, first * vectors.shape[1] + second)


def pick(vectors: Tensor, numbers: Tensor) -> Tensor:
    """`vectors[:, numbers]`. With the fields in front, whole rows are copied, and summed in a fixed order backwards."""
    batch, fields, width = vectors.shape
    rows = vectors.transpose(0, 1).reshape(fields, batch * width)
    return nn.functional.embedding(numbers, rows).view(len(numbers), batch, width).transpose(0, 1)


def symmetric_polynomials(vectors: Tensor, order: int) -> list[Tensor]:
    """For k from 1 to `order`, the sum of the products of every k distinct fields: (batch, width) each.

    These are the ANOVA kernels, by the recursion of Blondel et al. 2016, algorithm 1.
    """
    terms, sums = vectors, [vectors.sum(1)]
    for skipped in range(1, order):
        terms = terms[:, :-1].cumsum(1) * vectors[:, skipped:]
        sums.append(terms.sum(1))
    return sums


class Bilinear(Layer):
    """(e_i W) * e_j for each pair, with one W for `all`, for `each` first field, or for each `pair`."""

    def __init__(self, fields: int, width: int, sharing: str) -> None:
        super().__init__()
        self.sharing = sharing
        count = {"all": 1, "each": fields - 1, "pair": pair_count(fields)}[sharing]
        self.weight = nn.Parameter(torch.empty(count, width, width))

    def reset(self) -> None:
        initialization.normal_(self.weight, std=self.weight.shape[1] ** -0.5)

    def forward(self, vectors: Tensor) -> Tensor:
        first, second = pair_numbers(vectors)
        if self.sharing == "pair":
            mapped = torch.bmm(pick(vectors, first).transpose(0, 1), self.weight).transpose(0, 1)
        else:
            mapped = pick((vectors[:, :-1].transpose(0, 1) @ self.weight).transpose(0, 1), first)
        return mapped * pick(vectors, second)
