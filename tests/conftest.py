import os
import pickle
import shutil
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:  # one core per worker; must precede the torch import
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

import pipeline  # noqa: F401  (disables telemetry before a test imports any library)
from pipeline.config.descriptor import load_descriptor
from pipeline.data.download import fetch_files
from pipeline.data.readers import read_published_splits
from pipeline.export.exporter import export_network
from pipeline.formats.model_metadata import ModelMetadata
from pipeline.formats.packed_dataset import Split
from pipeline.images.spec import InputSpec
from tests.scratch_project import Project
from tests.support import (
    ROOT,
    create_dataset,
    create_recipe,
    create_synthetic_photo,
    extract_features,
    run_training,
)

# A test that uses one of these fixtures is marked `integration`.
INTEGRATION_FIXTURES = {"completed_project", "browser", "real_data"}

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
for name in list(os.environ):
    if name.startswith(("MLFLOW_TRACKING", "MLFLOW_EXPERIMENT", "PIPELINE_MIRROR", "DVC_ROOT")):
        del os.environ[name]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.integration)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def compute_once(tmp_path_factory, name, compute):
    """Return `compute()`, which runs in only one of a test run's xdist workers."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return compute()
    path = tmp_path_factory.getbasetemp().parent / f"{name}.pickle"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="session", autouse=True)
def _isolate_download_cache(tmp_path_factory):
    os.environ["PIPELINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("PIPELINE_TEST_DATA")
    if not directory:
        pytest.skip("PIPELINE_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def mnist_5k():
    """The 4,000 shuffled training images and the 1,000 test images."""
    descriptor = load_descriptor(ROOT / "datasets/mnist-5k.yaml")
    train, test = read_published_splits(descriptor, fetch_files("mnist-5k", descriptor))
    return train[np.random.default_rng(0).permutation(len(train))], test


@pytest.fixture(scope="session")
def digits(mnist_5k):
    train, test = mnist_5k
    return create_dataset(train[:3600], train[3600:], test)


@pytest.fixture(scope="session")
def synthetic_photos():
    """64 color images of 32 x 32 pixels, with arbitrary labels."""
    images = np.stack([create_synthetic_photo(seed, 32) for seed in range(64)])
    split = Split(images, np.arange(64) % 10)
    return create_dataset(split, split[:8], split[:8], InputSpec(32, 32, 3, "stretch"))


@pytest.fixture(scope="session")
def network(tmp_path_factory, digits):
    def train_digit_network():
        recipe = create_recipe("digits-fast", epochs=4, min_steps=0)
        return run_training(digits, recipe).result.network

    return compute_once(tmp_path_factory, "network", train_digit_network)


@pytest.fixture(scope="session")
def export_result(tmp_path_factory, digits, network):
    def export_digit_network():
        metadata = ModelMetadata(digits.classes, digits.input, {"training_id": "test"})
        features = extract_features(network, digits.splits["train"][:1000])
        return export_network(network, 0.5, features, digits, metadata)

    return compute_once(tmp_path_factory, "export_result", export_digit_network)


@pytest.fixture(scope="session")
def model_file(tmp_path_factory, export_result):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    path.write_bytes(export_result.fp32_bytes)
    return path


@pytest.fixture(scope="session")
def completed_project(tmp_path_factory):
    """A project after its first `dvc repro`, under a non-ASCII path. Tests must not modify it."""

    def run_pipeline():
        root = tmp_path_factory.mktemp("first") / "mon projet été"
        project = Project.create_from_working_tree(root)
        project.run_command("python -m pipeline starter")
        project.first_output = project.run_command("dvc repro")
        return project

    return compute_once(tmp_path_factory, "completed_project", run_pipeline)


@pytest.fixture
def project(completed_project, tmp_path):
    """A copy of `completed_project` that a test may modify."""
    return Project(shutil.copytree(completed_project.root, tmp_path / "copy", symlinks=True))


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    disabled_features = ["background-networking", "component-update", "sync", "quic"]
    flags = [*(f"--disable-{name}" for name in disabled_features), "--no-first-run"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A browser tab that blocks every external request and records it in `external_requests`."""
    page = browser.new_page(viewport={"width": 1500, "height": 950})
    page.external_requests = []

    def block_request(route):
        page.external_requests.append(route.request.url)
        route.abort()

    local_prefixes = ("file:", "data:", "http://127.0.0.1")
    page.route(lambda url: not url.startswith(local_prefixes), block_request)
    yield page
    page.close()
