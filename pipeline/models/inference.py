"""Batched inference over image arrays that may be larger than memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.formats.packed_dataset import CPU_BATCH_VALUES, iterate_batches
from pipeline.models.network import Network
from pipeline.models.winograd import disable_winograd
from pipeline.utils.progress import show_progress

Features = NDArray[np.float16]

GPU_BATCH_VALUES = 1 << 24  # pixel values per batch
MIN_PROGRESS_BAR_VALUES = 1 << 22  # a backbone is slow enough for a progress bar from this size


class InferenceOutputs(NamedTuple):
    logits: NDArray[np.float32]  # averaged over the test-time views
    single_view_logits: NDArray[np.float32]  # of the unaugmented image
    features: Features  # the embedding of each image, which the classifier takes as input


@torch.inference_mode()
def run_module_on_cpu(
    module: Callable[[Tensor], Tensor], images: NDArray[Any]
) -> NDArray[np.float32]:
    """Return the outputs of `module` in float32 and without Winograd, like the exported model."""
    with disable_winograd():
        outputs = [module(batch) for batch in _iterate_tensor_batches(images, "cpu")]
        return torch.cat(outputs).numpy()


def run_inference(
    network: Network, images: NDArray[Any], device: str, title: str, views: int = 1
) -> InferenceOutputs:
    """Run `network` on `device`, then move it to the CPU. `title` labels the progress bar."""
    image_count = len(images)
    logits = np.empty((image_count, network.class_count), np.float32)
    single_view_logits = np.empty_like(logits)
    features = np.empty((image_count, network.feature_count), np.float16)
    network.to(device).eval()
    is_slow = network.backbone is not None and images.size >= MIN_PROGRESS_BAR_VALUES
    completed_count = 0
    with show_progress(title, image_count, quiet=not is_slow) as update_progress:
        for batch in _iterate_tensor_batches(images, device, views):
            # Not around `network.to`: weights moved in inference mode cannot be trained afterward.
            with torch.inference_mode():
                outputs = network.forward_with_views(batch, views)
            rows = slice(completed_count, completed_count + len(batch))
            logits[rows] = outputs.logits.cpu()
            single_view_logits[rows] = outputs.single_view_logits.cpu()
            features[rows] = outputs.features.cpu()
            completed_count += len(batch)
            update_progress(completed_count, "")
    network.cpu()
    return InferenceOutputs(logits, single_view_logits, features)


def _iterate_tensor_batches(
    images: NDArray[Any], device: str, view_count: int = 1
) -> Iterator[Tensor]:
    max_values = CPU_BATCH_VALUES if device == "cpu" else GPU_BATCH_VALUES
    for batch in iterate_batches(images, max_values // view_count):
        yield torch.tensor(batch, device=device)
