"""Download the ONNX model that a `runs:/` or `models:/` URI refers to."""

import re

from pipeline.tracking.registry import (
    download_version_file,
    find_registered_model,
    list_models_with_champion,
)
from pipeline.tracking.run_search import MODEL_ARTIFACT, download_exported_files, find_run_by_name
from pipeline.tracking.store import Store, open_store, tracking_errors
from pipeline.utils.errors import PipelineError

RUN_URI_PATTERN = r"runs:/(?P<run>[^/]+)(?:/(?:model|(?P<artifact>model(?:\.fp32)?\.onnx))?)?"
REGISTRY_URI_PATTERN = r"models:/(?P<name>[^/@]+)(?:@(?P<alias>.+)|/(?P<version>\d+))"


def download_model(uri: str) -> bytes:
    """Return the model at runs:/RUN[/FILE], models:/NAME@ALIAS or models:/NAME/VERSION."""
    store = open_store(create=False)
    if match := re.fullmatch(RUN_URI_PATTERN, uri):
        return _download_from_run(store, match["run"], match["artifact"])
    if match := re.fullmatch(REGISTRY_URI_PATTERN, uri):
        return _download_from_registry(store, match["name"], match["alias"], match["version"])
    raise PipelineError(
        f"Invalid model URI {uri}. Use models:/NAME@champion, models:/NAME/VERSION or runs:/RUN."
    )


def _download_from_run(store: Store, run_name: str, artifact_name: str | None) -> bytes:
    run = find_run_by_name(store, run_name)
    # Only an int8 run stores model.fp32.onnx. In other runs, model.onnx is the fp32 model.
    is_int8 = run.data.tags.get("numbers") == "int8"
    if not artifact_name or not is_int8:
        artifact_name = MODEL_ARTIFACT
    with download_exported_files(store, run, artifact_name) as (model_file,):
        return model_file.read_bytes()


def _download_from_registry(
    store: Store, model_name: str, alias: str | None, version_number: str
) -> bytes:
    if not find_registered_model(store, model_name):
        model_names = ", ".join(list_models_with_champion(store)) or "none"
        raise PipelineError(
            f"No model named {model_name} is registered. Models with a champion: {model_names}."
        )
    with tracking_errors(store.uri):
        if alias:
            version = store.client.get_model_version_by_alias(model_name, alias)
        else:
            version = store.client.get_model_version(model_name, version_number)
        return download_version_file(store, version, MODEL_ARTIFACT)
