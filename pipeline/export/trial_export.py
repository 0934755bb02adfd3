"""A trial export before training, so that a custom module that ONNX cannot run fails early."""

import warnings

import numpy as np
import onnxruntime
import torch

from pipeline.export.tracing import INPUT_NAME, trace_to_onnx
from pipeline.models.network import Network
from pipeline.utils.errors import PipelineError

BATCH_SIZES = (3, 1)  # both differ from the traced batch size
TOLERANCE = 1e-3  # relative and absolute, on the logits
FATAL_LOG_SEVERITY = 4
MAX_ERROR_LENGTH = 300  # characters
EXPORT_HINT = (
    "Its forward method must not depend on the batch size (use x.flatten(1), not len(x) or "
    "squeeze()), must be deterministic in eval mode (use nn.Dropout, not F.dropout), and must use "
    "only operations that ONNX supports."
)


def check_exportable(network: Network) -> None:
    """Raise PipelineError unless `network` exports and gives the same logits in ONNX Runtime."""
    images = torch.randint(256, (max(BATCH_SIZES), *network.shape), dtype=torch.uint8)
    try:
        _export_and_compare_logits(network, images)
    except Exception as error:  # the exporter and the runtime raise many exception types
        first_line = str(error).strip().partition("\n")[0][:MAX_ERROR_LENGTH]
        raise PipelineError(
            f"The recipe's module cannot be exported: {first_line}\n{EXPORT_HINT}"
        ) from error


def _export_and_compare_logits(network: Network, images: torch.Tensor) -> None:
    with warnings.catch_warnings(action="ignore"):
        model_bytes = trace_to_onnx(network.eval(), network.shape)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_LOG_SEVERITY
    session = onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
    torch_logits = network(images).detach().numpy()
    for batch_size in BATCH_SIZES:
        expected = torch_logits[:batch_size]
        (actual,) = session.run(None, {INPUT_NAME: images[:batch_size].numpy()})
        has_same_shape = actual.shape == expected.shape
        if not has_same_shape or not np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE):
            raise ValueError(
                f"its outputs for a batch of {batch_size} differ between ONNX Runtime and PyTorch"
            )
