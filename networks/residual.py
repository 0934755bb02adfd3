"""An example of a custom network. A recipe selects it with `network: networks.residual.Net`.

Keep custom networks in this directory: it is a DVC dependency, so an edit triggers retraining.
"""

from torch import Tensor, nn


class Block(nn.Module):
    """A residual block. As a single layer: `{layer: module, path: networks.residual.Block}`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The residual branch. Its attribute name is part of the state_dict keys.
        self.change = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.change(inputs)


class Net(nn.Sequential):
    """Maps normalized images, [batch, channels, size, size], to logits, [batch, classes]."""

    def __init__(self, channels: int, classes: int, width: int = 32) -> None:
        super().__init__(
            nn.Conv2d(channels, width, 4, stride=2),
            Block(width),
            nn.MaxPool2d(2),
            Block(width),
            nn.Flatten(),
            nn.LazyLinear(classes),
        )
