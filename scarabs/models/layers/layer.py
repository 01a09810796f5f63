"""The base of layers that hold parameters of their own."""

from torch import nn


class Layer(nn.Module):
    def reset(self) -> None:
        """Draw this layer's own parameters, through `transformers.initialization`, which spares loaded ones."""
        raise NotImplementedError
