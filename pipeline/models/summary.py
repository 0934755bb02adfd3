"""A per-layer summary of a network: output, receptive field, parameters and multiply-adds."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipeline.config.layer_specs import (
    CustomModuleSpec,
    DropoutSpec,
    LayerSpec,
    PoolSpec,
    PretrainedSpec,
    ResidualSpec,
    WindowSpec,
)
from pipeline.models.network import Network, format_shape
from pipeline.rendering.text_table import format_table

COLUMNS = ("Layer", "Output", "Receptive field", "Parameters", "Multiply-adds", "Note")


@dataclass(frozen=True)
class LayerSummary:
    name: str
    output: Tensor  # for one image, without the batch dimension
    receptive_field: int | None  # width in pixels; None from a custom or pretrained layer onward
    parameter_count: int
    multiply_add_count: int
    warning: str  # empty unless the stride drops pixels


def summarize_layers(network: Network, image: Tensor | None = None) -> list[LayerSummary]:
    """Summarize each layer on `image`, [height, width, channels], which defaults to black."""
    if image is None:
        image = torch.zeros(network.shape)
    with torch.no_grad():
        inputs = network.eval().normalize_images(torch.stack([image, image]))
        return list(_iterate_layer_summaries(network, inputs))


def build_summary_rows(layers: list[LayerSummary]) -> list[tuple[str, ...]]:
    """Return a row of text per layer, in the order of COLUMNS, followed by a row of totals."""
    total_parameters = sum(layer.parameter_count for layer in layers)
    total_multiply_adds = sum(layer.multiply_add_count for layer in layers)
    total_row = ("Total", "", "", f"{total_parameters:,}", f"{total_multiply_adds:,}", "")
    return [*map(_format_layer_row, layers), total_row]


def format_summary(rows: list[tuple[str, ...]]) -> str:
    return format_table([COLUMNS, *rows], "<>>>>")


def _format_layer_row(layer: LayerSummary) -> tuple[str, ...]:
    field_size = layer.receptive_field
    return (
        layer.name,
        format_shape(layer.output.shape),
        f"{field_size} x {field_size}" if field_size else "unknown",
        f"{layer.parameter_count:,}",
        f"{layer.multiply_add_count:,}",
        layer.warning,
    )


def _iterate_layer_summaries(network: Network, activations: Tensor) -> Iterator[LayerSummary]:
    receptive_field: int | None = 1
    cumulative_stride = 1  # input pixels between adjacent outputs
    layers = zip(network.layer_specs, network.layers, strict=True)
    for layer_number, (spec, module) in enumerate(layers, 1):
        if isinstance(spec, CustomModuleSpec | PretrainedSpec):
            receptive_field = None
        if receptive_field is not None:
            receptive_field += _compute_field_growth(spec, activations) * cumulative_stride
        warning = ""
        if isinstance(spec, WindowSpec):
            cumulative_stride *= spec.effective_stride
            warning = _format_dropped_pixels_warning(spec, activations.shape[-1])
        activations, multiply_add_count = _run_and_count_multiply_adds(module, activations)
        yield LayerSummary(
            name=f"{layer_number} {_format_layer_name(spec)}",
            output=activations[0].clone(),
            receptive_field=receptive_field,
            parameter_count=sum(parameter.numel() for parameter in module.parameters()),
            multiply_add_count=multiply_add_count,
            warning=warning,
        )


def _compute_field_growth(spec: LayerSpec, inputs: Tensor) -> int:
    """Return the number of rows of `inputs` that one output depends on, minus one."""
    if isinstance(spec, WindowSpec):
        return spec.kernel - 1
    if isinstance(spec, ResidualSpec):
        return sum(_compute_field_growth(inner_spec, inputs) for inner_spec in spec.layers)
    is_global = spec.layer in ("dense", "flatten", "global_max_pool")
    if is_global and inputs.ndim == 4:
        return inputs.shape[-1] - 1
    return 0


def _format_dropped_pixels_warning(spec: WindowSpec, input_size: int) -> str:
    dropped_count = spec.count_dropped_pixels(input_size)
    if not dropped_count:
        return ""
    formula = spec.format_output_size(input_size)
    return f"drops {dropped_count} px at the right and bottom: {formula}"


def _run_and_count_multiply_adds(module: nn.Module, inputs: Tensor) -> tuple[Tensor, int]:
    """Return the output, and the multiply-adds per image of all convolutions and dense layers."""
    counts = []

    def record_multiply_adds(layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel() // len(inputs))

    hooks = [
        layer.register_forward_hook(record_multiply_adds)
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d | nn.Linear)
    ]
    outputs = module(inputs)
    for hook in hooks:
        hook.remove()
    return outputs, sum(counts)


def _format_layer_name(spec: LayerSpec) -> str:
    if isinstance(spec, WindowSpec):
        name = f"{spec.layer} {spec.kernel} x {spec.kernel}"
        default_stride = spec.kernel if isinstance(spec, PoolSpec) else 1
        if spec.effective_stride != default_stride:
            name += f", stride {spec.effective_stride}"
        if spec.padding:
            name += f", padding {spec.padding}"
        return name
    if isinstance(spec, DropoutSpec):
        return f"dropout {spec.rate:g}"
    if isinstance(spec, PretrainedSpec):
        return spec.name
    if isinstance(spec, CustomModuleSpec):
        return spec.path
    return spec.layer
