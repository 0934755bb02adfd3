import numpy as np

from pipeline.formats.packed_dataset import Split
from pipeline.models.inference import run_module_on_cpu
from pipeline.training.trainer import compute_class_weights
from tests.support import create_dataset, create_recipe, run_training


def test_nearly_balanced_classes_are_not_weighted():
    assert compute_class_weights(np.array([0] * 12 + [1] * 10), 2) is None


def test_class_weights_cancel_an_imbalanced_prior():
    labels = np.array([0] * 90 + [1] * 10)
    split = Split(np.zeros((100, 28, 28, 1), np.uint8), labels)  # only the prior can be learned
    dataset = create_dataset(split, split[:0], split, classes=["a", "b"])
    recipe = create_recipe([], epochs=100, lr=0.05)
    network = run_training(dataset, recipe).result.network
    logits = run_module_on_cpu(network, split.images[:1])
    assert np.ptp(logits) < 0.05  # without class weights, the difference is 2.2
