"""Networks in which each layer multiplies by the input once more."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import initialization

from scarabs.models.layers.layer import Layer


class VectorCross(Layer):
    """x_0 (w . x) + b + x (Wang et al. 2017, equation 3)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(1, size)), nn.Parameter(torch.empty(size))

    def reset(self) -> None:
        initialization.xavier_normal_(self.weight)
        initialization.zeros_(self.bias)

    def forward(self, first: Tensor, crossed: Tensor) -> Tensor:
        return torch.addcmul(crossed + self.bias, first, nn.functional.linear(crossed, self.weight))


class LowRankMixture(Layer):
    """The sum over experts of gate(x) (U tanh(C tanh(V' x)) + b) (Wang et al. 2021, equations 3 and 4)."""

    def __init__(self, size: int, rank: int, experts: int) -> None:
        super().__init__()
        self.gate = nn.Linear(size, experts, bias=False) if experts > 1 else None
        self.down, self.up = (nn.Parameter(torch.empty(experts, size, rank)) for _ in range(2))
        self.within, self.bias = (
            nn.Parameter(torch.empty(experts, rank, rank)),
            nn.Parameter(torch.empty(experts, size)),
        )

    def reset(self) -> None:
        _, size, rank = self.down.shape
        for weight, inputs in (self.down, size), (self.within, rank), (self.up, rank):
            initialization.normal_(weight, std=inputs**-0.5)
        initialization.zeros_(self.bias)

    def forward(self, crossed: Tensor) -> Tensor:
        shares = crossed.new_ones(crossed.shape[0], 1) if self.gate is None else self.gate(crossed).softmax(1)
        hidden = torch.einsum("bs,esr->ber", crossed, self.down).tanh()
        hidden = torch.einsum("ber,eqr->beq", hidden, self.within).tanh() * shares[:, :, None]
        return torch.einsum("beq,esq->bs", hidden, self.up) + shares @ self.bias


class CrossNetwork(nn.Module):
    """x_{l+1} = x_0 * f_l(x_l) + x_l, where f is linear (Wang et al. 2021, equation 1) or a low-rank mixture."""

    def __init__(self, size: int, layers: int, rank: int | None = None, experts: int = 1) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            LowRankMixture(size, rank, experts) if rank else nn.Linear(size, size) for _ in range(layers)
        )

    def forward(self, first: Tensor) -> Tensor:
        crossed = first
        for layer in self.layers:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return crossed


class CIN(nn.Module):
    """X^k_h = the sum of W^k_{h,i,j} (X^0_i * X^{k-1}_j), each summed over its width (Lian et al. 2018, 6 and 7)."""

    def __init__(self, fields: int, units: Sequence[int], bias: bool = False) -> None:
        super().__init__()
        sizes = zip([fields, *units], units, strict=False)
        self.layers = nn.ModuleList(nn.Linear(fields * before, after, bias=bias) for before, after in sizes)
        self.output_size = sum(units)

    def forward(self, vectors: Tensor) -> Tensor:
        first = maps = vectors.mT.contiguous()  # (batch, width, maps), so that a layer is one matrix product
        pooled = []
        for layer in self.layers:
            maps = layer((first[..., None] * maps[..., None, :]).flatten(2))
            pooled.append(maps.sum(1))
        return torch.cat(pooled, dim=1)
