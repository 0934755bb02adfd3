"""Registering a model version."""

import importlib.metadata

import onnxruntime
import pytest

from pipeline.experiments.promotion import promote_run
from pipeline.tracking import registry
from tests.tracking.helpers import create_predictions, log_exported_run, open_empty_store

pytestmark = pytest.mark.integration


@pytest.fixture
def store(tmp_path, monkeypatch):
    return open_empty_store(tmp_path, monkeypatch)


def promote_new_run(store):
    run = log_exported_run(store, "run", "ab", create_predictions("ab", "ab"))
    return promote_run(store, run, "digits", margin=0, force=False)


def test_serving_requirements_with_onnxruntime_gpu(store, tmp_path, monkeypatch):
    get_version = importlib.metadata.version

    def get_version_except_onnxruntime(name):
        if name == "onnxruntime":
            raise importlib.metadata.PackageNotFoundError(name)
        return get_version(name)

    monkeypatch.setattr(importlib.metadata, "version", get_version_except_onnxruntime)
    promote_new_run(store)
    (requirements_file,) = tmp_path.glob("mlartifacts/**/requirements.txt")
    requirements = dict(line.split("==") for line in requirements_file.read_text().split())
    assert requirements["onnxruntime"] == onnxruntime.__version__
    assert "pi-heif" in requirements
    assert "pillow-heif" not in requirements


def test_model_that_another_client_registers_concurrently_is_reused(store, monkeypatch):
    create_registered_model = store.client.create_registered_model

    def create_after_other_client(name, **options):
        create_registered_model(name)
        create_registered_model(name, **options)

    monkeypatch.setattr(store.client, "create_registered_model", create_after_other_client)
    assert "version 1" in promote_new_run(store)
    assert registry.list_models_with_champion(store) == ["digits"]
