"""Pretrained backbones. The weights are generated locally, so nothing is downloaded."""

import functools
import http.server
import threading

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from pipeline.config.recipe import load_recipe
from pipeline.export.tracing import trace_to_onnx
from pipeline.formats.packed_dataset import Split
from pipeline.images.spec import InputSpec
from pipeline.models.inference import run_module_on_cpu
from pipeline.models.network import Network
from pipeline.models.storage import predict_split
from pipeline.utils.errors import PipelineError
from tests.scratch_project import Project
from tests.support import ROOT, create_dataset, create_recipe, find_free_port, run_training

MODEL_NAME = "test_resnet.r160_in1k"
IMAGE_SHAPE = (32, 32, 3)
CLASS_COUNT = 3
BACKBONE_LAYERS = [{"layer": "pretrained", "name": MODEL_NAME, "taps": [1, 2]}, "batch_norm"]
PRINT_WEIGHTS_SIZE_COMMAND = (
    'python -c "from pipeline.utils.process import handle_exit; '
    "from pipeline.utils.log import configure_logging; "
    "from pipeline.models.backbone import fetch_pretrained_weights; "
    "configure_logging(); "
    f"print(handle_exit()(fetch_pretrained_weights)('{MODEL_NAME}').stat().st_size)\""
)


@pytest.fixture(scope="module")
def hub_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def weights_path(hub_directory):
    """Random weights, at the path from which the Hugging Face client downloads them."""
    torch.manual_seed(0)
    path = hub_directory / f"timm/{MODEL_NAME}/resolve/main/model.safetensors"
    path.parent.mkdir(parents=True)
    save_file(timm.create_model(MODEL_NAME).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def color_dataset():
    """Noise images whose label is their brightest color channel."""
    image_count = 120
    labels = np.arange(image_count) % CLASS_COUNT
    images = np.random.default_rng(0).integers(0, 150, (image_count, *IMAGE_SHAPE), np.uint8)
    images[np.arange(image_count), :, :, labels] += 100
    split = Split(images, labels)
    spec = InputSpec(*IMAGE_SHAPE, "stretch")
    return create_dataset(split[:90], split[90:105], split[105:], spec, list("rgb"))


@pytest.mark.integration
@pytest.mark.parametrize("lr_ratio", [0, 0.1])
def test_backbone_is_frozen_or_fine_tuned_and_exports(
    color_dataset, weights_path, lr_ratio, tmp_path
):
    recipe = create_recipe(BACKBONE_LAYERS, epochs=25, batch_size=30, backbone_lr_ratio=lr_ratio)
    result = run_training(color_dataset, recipe, start_from=weights_path).result
    network = result.network
    initial_state = Network(recipe, IMAGE_SHAPE, CLASS_COUNT, weights_path).backbone.state_dict()
    is_unchanged = all(
        torch.equal(initial_state[key], tensor)
        for key, tensor in network.backbone.state_dict().items()
    )
    is_frozen = lr_ratio == 0
    assert is_unchanged == is_frozen
    assert bool(result.features) == is_frozen
    assert network.mean.tolist() == [127.5] * 3  # the backbone's mean, not the dataset's

    test_split = color_dataset.splits["test"]
    logits = run_module_on_cpu(network, test_split.images)
    assert (logits.argmax(1) == test_split.labels).all()
    session = onnxruntime.InferenceSession(trace_to_onnx(network, network.shape))
    (onnx_logits,) = session.run(None, {"images": test_split.images})
    assert np.allclose(onnx_logits, logits, atol=1e-3)

    for split_name, features in result.features.items():
        np.save(tmp_path / f"{split_name}-features.npy", features)
    val_logits = predict_split("val", tmp_path, color_dataset, network, "cpu").logits
    expected_val_logits = run_module_on_cpu(network, color_dataset.splits["val"].images)
    assert np.allclose(val_logits, expected_val_logits, atol=0.05)


def test_misspelled_backbone_name_gets_a_suggestion():
    recipe = load_recipe(ROOT / "recipes/photos.yaml").replace_backbone("resnet18.a1_inlk")
    with pytest.raises(PipelineError, match=r"did you mean resnet18\.a1_in1k"):
        Network(recipe, IMAGE_SHAPE, CLASS_COUNT)


def test_weights_of_another_backbone_are_rejected(weights_path):
    recipe = load_recipe(ROOT / "recipes/photos.yaml").replace_backbone("resnet18")
    with pytest.raises(PipelineError, match="cannot be loaded into"):
        Network(recipe, IMAGE_SHAPE, CLASS_COUNT, weights_path)


@pytest.mark.parametrize("prefix", ["", "layer4."])
def test_weights_that_lack_tensors_are_rejected(weights_path, tmp_path, prefix):
    weights = load_file(weights_path)
    renamed = {
        f"backbone.{key}" if key.startswith(prefix) else key: tensor
        for key, tensor in weights.items()
    }
    save_file(renamed, tmp_path / "w.safetensors")
    with pytest.raises(
        PipelineError, match=rf"lacks \d+ of the \d+ tensors .* has backbone.{prefix}"
    ):
        Network(
            create_recipe(BACKBONE_LAYERS), IMAGE_SHAPE, CLASS_COUNT, tmp_path / "w.safetensors"
        )


def test_weights_of_a_deeper_variant_are_rejected(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file(timm.create_model(MODEL_NAME, layers=(1, 2, 1, 1)).state_dict(), path)
    with pytest.raises(PipelineError, match=r"lacks, such as layer2\.1\."):
        Network(create_recipe(BACKBONE_LAYERS), IMAGE_SHAPE, CLASS_COUNT, path)


@pytest.mark.parametrize("class_count", [0, 7])
def test_weights_load_with_any_classifier_and_channel_count(tmp_path, class_count):
    path = tmp_path / "w.safetensors"
    model = timm.create_model(MODEL_NAME, num_classes=class_count)
    save_file(model.state_dict(), path)
    loaded = Network(
        create_recipe(BACKBONE_LAYERS), (32, 32, 1), CLASS_COUNT, path
    ).backbone.network
    assert torch.equal(loaded.layer4[0].conv1.weight, model.layer4[0].conv1.weight)


def test_backbone_weights_are_rejected_without_a_pretrained_layer(color_dataset, weights_path):
    with pytest.raises(PipelineError, match="has no pretrained layer"):
        run_training(color_dataset, create_recipe(["relu"]), start_from=weights_path)


def test_exported_model_of_another_architecture_is_rejected(color_dataset, model_file):
    with pytest.raises(PipelineError, match="has a different architecture"):
        run_training(color_dataset, create_recipe(BACKBONE_LAYERS), start_from=model_file)


def fetch_weights_in_subprocess(port, cache_directory, **options):
    """Return the output of a process that fetches the weights from a hub on a local port."""
    return Project(ROOT).run_command(
        PRINT_WEIGHTS_SIZE_COMMAND,
        HF_ENDPOINT=f"http://127.0.0.1:{port}",
        HF_HUB_CACHE=str(cache_directory),
        HF_TOKEN="",
        HF_HUB_OFFLINE="0",
        **options,
    )


@pytest.mark.integration
def test_failed_download_suggests_a_recipe_without_a_backbone(tmp_path):
    output = fetch_weights_in_subprocess(find_free_port(), tmp_path, fails=True)
    assert "Set train.recipe to cifar-fast" in output


@pytest.mark.integration
def test_weights_are_downloaded_only_once(hub_directory, weights_path, tmp_path):
    requested_paths = []

    class HubRequestHandler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            requested_paths.append(self.path)
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", "a" * 40)
            super().end_headers()

    handler = functools.partial(HubRequestHandler, directory=hub_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            first_output = fetch_weights_in_subprocess(server.server_port, tmp_path)
            requested_paths.clear()
            second_output = fetch_weights_in_subprocess(server.server_port, tmp_path)
        finally:
            server.shutdown()
    assert f"Downloading the weights of {MODEL_NAME} from http://127.0.0.1" in first_output
    assert second_output.split() == [str(weights_path.stat().st_size)]
    assert requested_paths == []
