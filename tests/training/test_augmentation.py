import numpy as np
import torch

from pipeline.config.recipe import AugmentationConfig
from pipeline.formats.packed_dataset import Split
from pipeline.training.augmentation import augment_batch


def augment_split(split, **settings):
    images = torch.tensor(split.images)
    labels = torch.tensor(split.labels)
    config = AugmentationConfig(**settings)
    generator = torch.Generator().manual_seed(0)
    return augment_batch(images, labels, labels % 2, config, generator).numpy()


def test_shift_moves_each_image_independently_without_blur(digits):
    copies = digits.splits["val"][np.zeros(200, int)]
    shifted = augment_split(copies, shift=1).round()
    assert len(np.unique(shifted, axis=0)) == 9
    assert set(shifted.ravel()) == set(copies.images.ravel())


def test_european_strokes_change_only_1_7_and_9(digits):
    val = digits.splits["val"]
    is_changed = abs(augment_split(val, european=0.99) - val.images).max((1, 2, 3)) > 100
    assert set(val.labels[is_changed]) == {1, 7, 9}


def test_stroke_width_both_thins_and_thickens(digits):
    val = digits.splits["val"]
    ink_ratios = augment_split(val, stroke_width=0.5).sum((1, 2, 3)) / val.images.sum((1, 2, 3))
    assert ink_ratios.min() < 0.85
    assert ink_ratios.max() > 1.2


def test_cutout_fills_one_complete_square():
    black = Split(np.zeros((200, 32, 32, 3), np.uint8), np.zeros(200, int))
    masks = augment_split(black, cutout=12)[..., 0] > 60
    assert masks.sum((1, 2)).tolist() == [144] * 200
    assert len(np.unique(masks, axis=0)) > 100


def test_light_applies_one_linear_map_per_image(synthetic_photos):
    split = synthetic_photos.splits["train"]
    slopes = []
    for original, augmented in zip(split.images, augment_split(split, light=0.2), strict=True):
        (slope, _), (residual,), *_ = np.polyfit(original.ravel(), augmented.ravel(), 1, full=True)
        assert residual < 0.01
        slopes.append(slope)
    assert 0.8 <= min(slopes) < 0.9
    assert 1.1 < max(slopes) <= 1.2
