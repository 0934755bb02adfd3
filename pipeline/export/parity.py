"""Checks that ONNX Runtime and PyTorch compute the same probabilities."""

import numpy as np
from torch import Tensor, nn

from pipeline.formats.packed_dataset import sample_evenly
from pipeline.images.spec import Pixels
from pipeline.models.inference import run_module_on_cpu
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.errors import PipelineError

PROBABILITY_TOLERANCE = 1e-3  # floating-point rounding errors are far smaller
MAX_SAMPLE_IMAGES = 2000
MAX_SAMPLE_VALUES = 1 << 19


def check_parity(module: nn.Module, model: OnnxModel, images: Pixels) -> float:
    """Return the largest difference in a probability, or raise if it exceeds the tolerance."""

    def compute_probabilities(batch: Tensor) -> Tensor:
        outputs: tuple[Tensor, Tensor] = module(batch)
        probabilities, _ = outputs
        return probabilities

    sample = sample_evenly(images, MAX_SAMPLE_IMAGES, MAX_SAMPLE_VALUES)
    expected = run_module_on_cpu(compute_probabilities, sample)
    # The batch of one image detects a graph with a fixed batch size.
    differences = [
        abs(model.predict_images(batch).probabilities - expected[: len(batch)]).max()
        for batch in (sample, sample[:1])
    ]
    max_difference = float(np.max(differences))
    if not max_difference <= PROBABILITY_TOLERANCE:  # negated so that NaN fails too
        raise PipelineError(
            f"ONNX Runtime disagrees with PyTorch: on {len(sample)} images, a probability differs "
            f"by {max_difference:.2g}, and the tolerance is {PROBABILITY_TOLERANCE:g}. "
            "No model was written."
        )
    return max_difference
