"""Sums that come out the same in every run."""

from torch import Tensor


def add_at(sums: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """`sums[rows] += values`, where rows may repeat. Of torch's two ways, each keeps its order on one device."""
    return sums.index_put_((rows,), values, accumulate=True) if sums.is_cuda else sums.index_add_(0, rows, values)
