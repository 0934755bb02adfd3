import numpy as np
import torch
from torch.nn.functional import avg_pool2d

from pipeline.formats.packed_dataset import Split
from pipeline.training.data_module import TrainingDataModule
from tests.support import create_dataset, create_recipe


def list_batches(dataset, recipe):
    config = recipe.resolve_for_dataset(len(dataset.splits["train"])).training
    data_module = TrainingDataModule(dataset, config, seed=0)
    return list(data_module.iterate_training_batches(torch.device("cpu")))


def test_each_image_is_flipped_in_alternate_epochs(synthetic_photos):
    split = Split(synthetic_photos.splits["train"].images, np.arange(64))  # label = row index
    dataset = create_dataset(split, split, split, synthetic_photos.input, ["x"] * 64)
    batches = list_batches(
        dataset, create_recipe([], epochs=3, batch_size=64, augment={"flip": True})
    )
    first, second, third = (batch.images[batch.labels.argsort()] for batch in batches)
    assert torch.allclose(first, second.flip(2), atol=0.01)
    assert torch.equal(first, third)
    unflipped_count = np.isclose(first, split.images, atol=0.01).all((1, 2, 3)).sum()
    assert 16 < unflipped_count < 48


def test_progressive_resizing_scales_without_cropping(synthetic_photos):
    recipe = create_recipe([], {"input": {"size": 32}}, epochs=4, batch_size=64, sizes=[16, 32])
    batches = list_batches(synthetic_photos, recipe)
    assert [batch.images.shape[1] for batch in batches] == [16, 16, 32, 32]
    small_mean = batches[0].images.float().mean(0).permute(2, 0, 1)
    large_mean = batches[-1].images.float().mean(0).permute(2, 0, 1)
    assert torch.allclose(small_mean, avg_pool2d(large_mean, 2), atol=0.01)
