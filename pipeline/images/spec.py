"""The input specification of a network: its image shape and preprocessing mode."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
# "ink" extracts and normalizes a handwritten glyph; "stretch" resizes the entire image.
FitMode = Literal["ink", "stretch"]
InkStep = Literal["binarise", "denoise", "deslant", "fill"]


@dataclass(frozen=True)
class InputSpec:
    """The field names are keys in model files and are hashed into `data_fingerprint`."""

    height: int
    width: int
    channels: int
    fit: FitMode  # The preprocessing mode.
    ink: list[InkStep] = field(default_factory=list)  # The enabled optional steps of the ink mode.

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels
