"""Test-time augmentation."""

import numpy as np
import pytest

from pipeline.formats.packed_dataset import PackedDataset
from pipeline.models.inference import run_inference, run_module_on_cpu
from pipeline.models.storage import load_trained_model
from pipeline.training.trainer import create_initial_network
from tests.support import SMALL_CNN, assert_onnx_parity, compute_accuracy, create_recipe


@pytest.mark.parametrize("view_count", [2, 6])
def test_views_are_averaged_in_torch_and_in_onnx(synthetic_photos, view_count):
    recipe = create_recipe(SMALL_CNN, {"views": view_count}, augment={"flip": True})
    network = create_initial_network(synthetic_photos, recipe).eval()
    images = synthetic_photos.splits["test"].images
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    view_logits = []
    for offset in (1, 0, 2)[: view_count // 2]:
        crop = padded[:, offset : offset + 32, offset : offset + 32]
        view_logits.append(run_module_on_cpu(network, crop))
        view_logits.append(run_module_on_cpu(network, crop[:, :, ::-1].copy()))
    outputs = run_inference(network, images, "cpu", "", view_count)
    assert np.allclose(outputs.logits, np.mean(view_logits, 0), atol=1e-5)
    assert np.allclose(outputs.single_view_logits, view_logits[0], atol=1e-5)
    assert_onnx_parity(network)


def test_views_apply_to_the_metrics_and_the_exported_model(project):
    recipe_file = project.root / "recipes/digits-fast.yaml"
    recipe_file.write_text(f"views: 2\n{recipe_file.read_text()}  augment: {{flip: true}}\n")
    project.set_params(recipe="digits-fast", epochs=1, val_fraction=0)
    output = project.run_command("dvc repro")
    metrics = project.list_runs()[0].data.metrics
    assert metrics["onnx_test_accuracy"] == pytest.approx(metrics["test_accuracy"], abs=0.0011)
    dataset = PackedDataset.load(project.root / "artifacts/packed")
    network, _ = load_trained_model(project.root / "artifacts/trained", dataset)
    expected = compute_accuracy(network, dataset.splits["test"])
    assert metrics["test_single_view_accuracy"] == pytest.approx(expected, abs=0.0011)
    percentage = f"{metrics['test_single_view_accuracy']:.2%}"
    assert f"single view: test {percentage}" in output
    assert f"single view {percentage}" in (project.root / "artifacts/report.html").read_text()
