"""Test-time augmentation: the flipped and shifted views over which logits are averaged."""

import torch
from torch import Tensor


def create_views(images: Tensor, view_count: int) -> Tensor:
    """Return [view_count * batch, height, width, channels], with the original images first.

    Two views are the image and its horizontal flip. Six views add both of these shifted by one
    pixel in each direction along the diagonal.
    """
    if view_count == 1:
        return images
    shifted_views = [images]
    if view_count != 2:
        shifted_views.append(_shift_diagonally(images, 1))
        shifted_views.append(_shift_diagonally(images, -1))
    unflipped_views = torch.cat(shifted_views)
    return torch.cat([unflipped_views, unflipped_views.flip(2)])


def _shift_diagonally(images: Tensor, offset: int) -> Tensor:
    """Shift by `offset` pixels on both axes, replicating the border as training does."""
    for axis in (1, 2):
        size = int(images.shape[axis])
        source_indices = (torch.arange(size, device=images.device) + offset).clamp(0, size - 1)
        images = images.index_select(axis, source_indices)
    return images
