"""Patch whitening: first-layer filters that decorrelate the training patches (Page, 2019)."""

import math

import torch
from torch import Tensor, nn

# Added to each eigenvalue, as a fraction of their mean, so that noise is not amplified.
RELATIVE_EPSILON = 5e-4
MIN_MEAN_EIGENVALUE = 1e-6  # keeps the filters finite for blank images
MAX_PATCH_VALUES = 1 << 23  # the images are subsampled so that their patches fit in this


@torch.no_grad()
def initialize_whitening_filters(conv: nn.Conv2d, images: Tensor) -> None:
    """Set the filters to the scaled eigenvectors of the patches of the normalized `images`.

    Each filter is paired with its negation, so that the following activation loses no information.
    """
    patch_value_count = images.numel() * conv.kernel_size[0] ** 2
    sample = images[:: math.ceil(patch_value_count / MAX_PATCH_VALUES)]
    # On a GPU, functional.unfold launches a kernel per image, and eigh is slow to load cuSOLVER.
    height, width = conv.kernel_size
    windows = sample.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 4, 5)
    patches = windows.flatten(3).flatten(0, 2).double()
    eigenvalues, eigenvectors = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu())
    epsilon = RELATIVE_EPSILON * eigenvalues.mean().clamp(min=MIN_MEAN_EIGENVALUE)
    scaled_eigenvectors = eigenvectors / (eigenvalues + epsilon).sqrt()
    filters = scaled_eigenvectors.T.reshape(-1, *conv.weight.shape[1:])
    conv.weight.copy_(torch.cat([filters, -filters]))
