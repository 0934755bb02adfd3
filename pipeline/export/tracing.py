"""Traces a torch module that takes uint8 images into a serialized ONNX model."""

import io
import warnings
from collections.abc import Sequence

import torch
from torch import nn

INPUT_NAME = "images"
OPSET_VERSION = 18


def trace_to_onnx(
    module: nn.Module, image_shape: Sequence[int], output_names: Sequence[str] = ("scores",)
) -> bytes:
    """Trace `module` on images of [height, width, channels], with a dynamic batch size."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "Constant folding")
        # Backbones assert their input size, which is constant. check_parity verifies the trace.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        torch.onnx.export(
            module,
            (torch.zeros(2, *image_shape, dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=list(output_names),
            dynamic_axes={name: {0: "batch"} for name in (INPUT_NAME, *output_names)},
            opset_version=OPSET_VERSION,
            # Folding would rename the weights that train.start_from reads. ONNX Runtime folds.
            do_constant_folding=False,
            # Tracing is seconds faster than torch.export, and stores no source paths in the file.
            dynamo=False,
        )
    return buffer.getvalue()
