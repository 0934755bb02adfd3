"""Register models in the MLflow Model Registry and manage their `champion` alias.

A model version holds a copy of the run's artifacts, so exporting the run again does not change it.
"""

import importlib.metadata
import json
import tempfile
import warnings
from pathlib import Path

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from pipeline.tracking.locks import get_project_lock
from pipeline.tracking.store import DESCRIPTION_TAG, Store, tracking_errors
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import hash_file

CHAMPION = "champion"
REGISTRY_LOCK = "registry"  # Held from reading the champion until its alias has been moved.
# A tag of the registered model: a JSON array of previous champions' version numbers, oldest first.
CHAMPION_HISTORY_TAG = "earlier_champions"
MAX_CHAMPION_HISTORY_LENGTH = 100
MAX_REGISTERED_MODELS = 1000
SERVING_REQUIREMENTS = (
    "mlflow",
    "loky",
    "numpy",
    "onnxruntime",
    "opencv-python-headless",
    "pillow",
    "pi-heif",
)
PACKAGE_DIRECTORY = Path(__file__).parent.parent


def find_registered_model(store: Store, model_name: str) -> RegisteredModel | None:
    with tracking_errors(store.uri):
        try:
            return store.client.get_registered_model(model_name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    return None


def find_champion(store: Store, model_name: str) -> ModelVersion | None:
    model = find_registered_model(store, model_name)
    if not model or CHAMPION not in model.aliases:
        return None
    with tracking_errors(store.uri):
        return store.client.get_model_version_by_alias(model_name, CHAMPION)


def list_models_with_champion(store: Store) -> list[str]:
    with tracking_errors(store.uri):
        models = store.client.search_registered_models(max_results=MAX_REGISTERED_MODELS)
    return [model.name for model in models if CHAMPION in model.aliases]


def list_champion_run_ids(store: Store) -> set[str]:
    champions = (find_champion(store, name) for name in list_models_with_champion(store))
    return {champion.run_id for champion in champions if champion and champion.run_id}


def register_model(
    store: Store,
    model_name: str,
    run: Run,
    model_file: Path,
    predictions_file: Path,
    pyfunc_file: Path,
) -> ModelVersion:
    """Return the version of `model_name` that holds the run's `model_file`, creating it if new."""
    client = store.client
    run_id = run.info.run_id
    model_hash = hash_file(model_file)
    with tracking_errors(store.uri), tempfile.TemporaryDirectory() as temp_directory:
        _ensure_registered_model(store, model_name)
        for version in client.search_model_versions(f"run_id = '{run_id}'"):
            if version.name == model_name and version.tags.get("sha256") == model_hash:
                return version

        model_directory = Path(temp_directory, "model")
        _save_pyfunc_model(model_directory, model_file, predictions_file, pyfunc_file)
        model_id = client.create_logged_model(store.experiment_id, "model", run_id).model_id
        client.log_model_artifacts(model_id, str(model_directory))
        client.finalize_logged_model(model_id, "READY")
        return client.create_model_version(
            model_name,
            source=f"models:/{model_id}",
            run_id=run_id,
            tags={"sha256": model_hash},
            description=run.data.tags.get(DESCRIPTION_TAG),
            model_id=model_id,
        )


def set_champion(store: Store, version: ModelVersion, reason: str) -> None:
    """Move the alias to `version`, and append the previous champion to the history."""
    previous_champion = find_champion(store, version.name)
    history = _read_champion_history(store, version.name)
    if previous_champion:
        history.append(int(previous_champion.version))
    with tracking_errors(store.uri):
        store.client.set_model_version_tag(version.name, version.version, "promoted", reason)
    _write_champion_state(store, version.name, int(version.version), history)


def roll_back_champion(store: Store, model_name: str) -> int:
    """Move the alias back to the previous champion, and return that version's number."""
    with get_project_lock(REGISTRY_LOCK):
        history = _read_champion_history(store, model_name)
        if not history:
            raise PipelineError(
                f"Cannot roll back the model {model_name}: it has no previous champion."
            )
        version_number = history.pop()
        _write_champion_state(store, model_name, version_number, history)
    return version_number


def download_version_file(store: Store, version: ModelVersion, artifact_name: str) -> bytes:
    from mlflow.artifacts import download_artifacts

    with tracking_errors(store.uri), tempfile.TemporaryDirectory() as temp_directory:
        version_uri = store.client.get_model_version_download_uri(version.name, version.version)
        path = download_artifacts(
            f"{version_uri}/artifacts/{artifact_name}",
            dst_path=temp_directory,
            tracking_uri=store.uri,
        )
        return Path(path).read_bytes()


def _ensure_registered_model(store: Store, model_name: str) -> None:
    if find_registered_model(store, model_name):
        return
    try:
        store.client.create_registered_model(
            model_name, description="An image classifier. Its input is the bytes of an image file."
        )
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another client created it first.
            raise


def _read_champion_history(store: Store, model_name: str) -> list[int]:
    model = find_registered_model(store, model_name)
    if not model:
        return []
    return list(json.loads(model.tags.get(CHAMPION_HISTORY_TAG, "[]")))


def _write_champion_state(
    store: Store, model_name: str, version_number: int, history: list[int]
) -> None:
    history_json = json.dumps(history[-MAX_CHAMPION_HISTORY_LENGTH:])
    with tracking_errors(store.uri):
        store.client.set_registered_model_alias(model_name, CHAMPION, str(version_number))
        store.client.set_registered_model_tag(model_name, CHAMPION_HISTORY_TAG, history_json)


def _save_pyfunc_model(
    output_directory: Path, model_file: Path, predictions_file: Path, pyfunc_file: Path
) -> None:
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import ColSpec, Schema

    requirements = [f"{name}=={_get_installed_version(name)}" for name in SERVING_REQUIREMENTS]
    # MLflow warns about type hints and missing input examples, neither of which applies here.
    with warnings.catch_warnings(action="ignore"):
        save_model(
            str(output_directory),
            python_model=str(pyfunc_file),
            artifacts={"model": str(model_file), "answers": str(predictions_file)},
            code_paths=[str(PACKAGE_DIRECTORY)],
            pip_requirements=requirements,
            signature=ModelSignature(Schema([ColSpec("binary", "image")])),
        )


def _get_installed_version(requirement: str) -> str:
    if requirement == "onnxruntime":
        # The module may come from onnxruntime-gpu, which has the same version numbers.
        return str(importlib.import_module("onnxruntime").__version__)
    return importlib.metadata.version(requirement)
