"""The schemas of the layers in a recipe's `network` list, and their output size calculations."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    WrapValidator,
    field_validator,
)

from pipeline.config.validation import Fraction, StrictModel, accept_integer_or, match_choice

Activation = Literal["relu", "gelu", "silu", "sigmoid", "tanh", "linear"]


class NormalInit(StrictModel):
    """Weight initialization from a normal distribution, instead of PyTorch's default."""

    std: PositiveFloat
    truncated: bool = False  # at two standard deviations
    bias: float = 0


def _validate_initialization(value: object, handler: Callable[[object], object]) -> object:
    """Validate an `Initialization` with one error message instead of one per union member."""
    if isinstance(value, str) and value != "identity":
        raise ValueError(f"should be identity or a mapping such as {{std: 0.1}}, not {value!r}")
    if isinstance(value, dict):
        return NormalInit.model_validate(value)
    return handler(value)


# With `identity`, each input channel has one filter that initially passes it through unchanged.
Initialization = Annotated[
    NormalInit | Literal["identity"], WrapValidator(_validate_initialization)
]


class WindowSpec(StrictModel):
    """A square sliding window. Each `size` parameter is the input height or width in pixels."""

    kernel: PositiveInt
    stride: PositiveInt | None = None  # by default, the kernel size
    padding: Annotated[NonNegativeInt | Literal["same"], accept_integer_or("same")] = 0

    @property
    def effective_stride(self) -> int:
        return self.stride or self.kernel

    def compute_padding(self, size: int) -> tuple[int, int]:
        """Return the leading and trailing padding. `same` gives ceil(size / stride) outputs."""
        if self.padding != "same":
            return self.padding, self.padding
        last_window_start = (size - 1) // self.effective_stride * self.effective_stride
        total = max(0, last_window_start + self.kernel - size)
        return total // 2, total - total // 2

    def compute_slide_range(self, size: int) -> int:
        """Return the padded size minus the kernel size; negative if the kernel does not fit."""
        return size - self.kernel + sum(self.compute_padding(size))

    def count_dropped_pixels(self, size: int) -> int:
        """Return the number of trailing input rows or columns that no window covers."""
        _, trailing_padding = self.compute_padding(size)
        return max(0, self.compute_slide_range(size) % self.effective_stride - trailing_padding)

    def format_output_size(self, size: int) -> str:
        """Return the output size formula, with this layer's values and the unrounded result."""
        total_padding = sum(self.compute_padding(size))
        expression = f"({size} - {self.kernel} + {total_padding}) / {self.effective_stride} + 1"
        output_size = self.compute_slide_range(size) / self.effective_stride + 1
        return f"(W - F + 2P) / S + 1 = {expression} = {output_size:.4g}"


class ConvSpec(WindowSpec):
    layer: Literal["conv"]
    filters: PositiveInt
    kernel: PositiveInt = 3
    stride: PositiveInt = 1
    bias: bool = True
    init: Initialization | None = None


class WhitenSpec(WindowSpec):
    """A convolution with frozen filters that whiten training patches, plus their negations."""

    layer: Literal["whiten"]
    kernel: Annotated[int, Field(ge=1, le=8)] = 2
    stride: PositiveInt = 1


class PoolSpec(WindowSpec):
    layer: Literal["max_pool", "avg_pool"]
    kernel: PositiveInt = 2

    @property
    def is_non_overlapping(self) -> bool:
        """Whether the windows tile the input without overlap, gaps or padding."""
        return self.effective_stride == self.kernel and not self.padding


class DenseSpec(StrictModel):
    layer: Literal["dense"]
    units: PositiveInt
    init: Initialization | None = None


class BatchNormSpec(StrictModel):
    layer: Literal["batch_norm"]
    scale: bool = True  # whether the scale is learned; the shift is always learned
    momentum: Annotated[float, Field(gt=0, le=1)] = 0.1  # a batch's weight in the running averages


class DropoutSpec(StrictModel):
    layer: Literal["dropout"]
    rate: Fraction = 0.5


class CustomModuleSpec(StrictModel):
    """A user-defined torch.nn.Module, with its import path and constructor arguments."""

    layer: Literal["module"]
    path: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @field_validator("path")
    @classmethod
    def _validate_import_path(cls, path: str) -> str:
        if not re.fullmatch(r"\w[\w.]*[.:]\w+", path):
            raise ValueError(f"should be an import path such as networks.residual.Net, not {path}")
        return path


class PretrainedSpec(StrictModel):
    """A pretrained timm model without its classifier."""

    layer: Literal["pretrained"]
    name: str
    # The stages whose average-pooled outputs are concatenated with the final features.
    taps: list[int] = Field(default_factory=list)


class ParameterlessSpec(StrictModel):
    layer: Literal["flatten", "global_max_pool", Activation]


class ResidualSpec(StrictModel):
    """Layers whose output is added to their input."""

    layer: Literal["residual"]
    layers: list["LayerEntry"] = Field(min_length=1)

    @field_validator("layers")
    @classmethod
    def _validate_layer_types(cls, layers: list["LayerSpec"]) -> list["LayerSpec"]:
        for layer in layers:
            if isinstance(layer, CustomModuleSpec | PretrainedSpec | WhitenSpec):
                raise ValueError(f"a residual block cannot contain a {layer.layer} layer")
        return layers


LayerSpec = (
    ConvSpec
    | WhitenSpec
    | PoolSpec
    | DenseSpec
    | BatchNormSpec
    | DropoutSpec
    | ResidualSpec
    | CustomModuleSpec
    | PretrainedSpec
    | ParameterlessSpec
)
LAYER_NAMES = [
    name
    for spec_class in get_args(LayerSpec)
    for name in get_args(spec_class.model_fields["layer"].annotation)
]


def _normalize_layer_entry(value: object) -> object:
    """Expand a bare name such as `relu` to `{layer: relu}`, and normalize the name's case."""
    entry = value if isinstance(value, dict) else {"layer": value}
    if "layer" not in entry:
        raise ValueError("the `layer` key is required, as in {layer: conv, filters: 32}")
    if entry["layer"] == "softmax":
        raise ValueError("remove the softmax layer: the loss and the exported model apply softmax")
    return entry | {"layer": match_choice(entry["layer"], LAYER_NAMES)}


LayerEntry = Annotated[
    LayerSpec, Field(discriminator="layer"), BeforeValidator(_normalize_layer_entry)
]
