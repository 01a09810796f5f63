"""A parameter's shape under any engine. ZeRO-3 empties the parameter, and keeps its shape beside it."""

from collections.abc import Sequence

from torch import Tensor


def whole_shape(parameter: Tensor) -> Sequence[int]:
    return getattr(parameter, "ds_shape", parameter.shape)


def whole_size(parameter: Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())
