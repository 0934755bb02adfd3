"""Open the MLflow tracking store: MLFLOW_TRACKING_URI, or else the project's SQLite database."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy import make_url

from pipeline.config.project_root import get_project_root
from pipeline.tracking.database import (
    LOCAL_ARTIFACTS_TAG,
    prepare_server_database,
    prepare_sqlite_database,
    update_artifact_paths,
)
from pipeline.utils.errors import PipelineError, redact_credentials

logger = logging.getLogger(__name__)

DATABASE_FILENAME = "mlflow.db"
ARTIFACTS_SUBDIRECTORY = "mlartifacts"
SQLITE_URI_PREFIX = "sqlite:///"
DATABASE_SERVER_URI_PREFIXES = ("postgresql", "mysql", "mssql")
CONNECTION_TIMEOUT_SECONDS = 4
MAX_CONNECTION_RETRIES = 2
MAX_ERROR_MESSAGE_LENGTH = 500

DESCRIPTION_TAG = "mlflow.note.content"  # The UI shows it as the description.
EXPERIMENT_TAGS = {
    # Without this tag, the UI shows its views for chat models.
    "mlflow.experimentKind": "custom_model_development",
    DESCRIPTION_TAG: "Image classifiers. On one dataset, choose by val_accuracy.",
}

logging.getLogger("mlflow").setLevel(logging.ERROR)
# With MLflow's defaults, a request to an unreachable server takes four minutes to fail.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", str(MAX_CONNECTION_RETRIES))
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


class TrackingError(PipelineError):
    """A failed call to the MLflow store."""


@dataclass(frozen=True)
class Store:
    """A connection to one experiment in an MLflow tracking store."""

    uri: str
    client: MlflowClient
    experiment_id: str


@contextmanager
def tracking_errors(uri: str) -> Iterator[None]:
    """Convert an exception in the block to a one-line TrackingError without credentials."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:  # MLflow does not wrap errors from requests, SQLAlchemy or boto.
        first_line = str(error).strip().partition("\n")[0]
        message = f"MLflow at {uri} failed: {first_line[:MAX_ERROR_MESSAGE_LENGTH]}"
        raise TrackingError(redact_credentials(message)) from error


@contextmanager
def tracking_warnings(uri: str, consequence: str) -> Iterator[None]:
    """Log an exception in the block as a warning that ends with `consequence`, and continue."""
    try:
        with tracking_errors(uri):
            yield
    except TrackingError as error:
        logger.warning(f"{error}\n{consequence}")


def convert_to_milliseconds(seconds: float) -> int:
    """Return a time in MLflow's unit, whole milliseconds."""
    return int(1000 * seconds)


def open_store(suffix: str = "", create: bool = True) -> Store:
    """Connect to the store, and create the experiment if it does not exist.

    `suffix` is appended to the experiment name. If `create` is false, a missing SQLite database is
    an error.
    """
    uri = os.environ.get("MLFLOW_TRACKING_URI") or SQLITE_URI_PREFIX + DATABASE_FILENAME
    database_file = None
    artifact_location = None  # A server chooses the location itself.
    if uri.startswith(SQLITE_URI_PREFIX):
        uri, database_file = _resolve_sqlite_uri(uri)
        if not create and not database_file.exists():
            raise PipelineError(
                f"There is no MLflow store at {database_file}. Run this command in the project's "
                "root directory, or set MLFLOW_TRACKING_URI."
            )
    with tracking_errors(uri), _use_short_timeouts():
        if database_file:
            artifact_location = (database_file.parent / ARTIFACTS_SUBDIRECTORY).as_uri()
            prepare_sqlite_database(database_file)
            update_artifact_paths(database_file, artifact_location)
        elif uri.startswith(DATABASE_SERVER_URI_PREFIXES):
            prepare_server_database(make_url(uri))
        client = MlflowClient(tracking_uri=uri, registry_uri=uri)
        return Store(uri, client, _get_or_create_experiment(client, artifact_location, suffix))


def _resolve_sqlite_uri(uri: str) -> tuple[str, Path]:
    """Return the percent-encoded absolute URI and its file. `uri` may be relative to the root."""
    url = make_url(uri)
    database_file = get_project_root() / (url.database or DATABASE_FILENAME)
    return url.set(database=database_file.as_posix()).render_as_string(), database_file


@contextmanager
def _use_short_timeouts() -> Iterator[None]:
    """Time out within seconds on a server that accepts the connection but never responds."""
    timeout_variables = ("MLFLOW_HTTP_REQUEST_TIMEOUT", "PGCONNECT_TIMEOUT")
    unset_variables = [name for name in timeout_variables if name not in os.environ]
    for name in unset_variables:
        os.environ[name] = str(CONNECTION_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        for name in unset_variables:
            del os.environ[name]


def _get_or_create_experiment(
    client: MlflowClient, artifact_location: str | None, suffix: str
) -> str:
    """Return the ID of the first of the experiments NAME, NAME-2, ... that is not deleted.

    A deleted experiment keeps its name reserved, so the name cannot be reused.
    """
    base_name = (os.environ.get("MLFLOW_EXPERIMENT_NAME") or "pipeline") + suffix
    tags = dict(EXPERIMENT_TAGS)
    if artifact_location:
        tags[LOCAL_ARTIFACTS_TAG] = "true"
    candidate_names = chain([base_name], (f"{base_name}-{number}" for number in count(2)))
    while True:
        name = next(candidate_names)
        experiment = client.get_experiment_by_name(name)
        if not experiment:
            try:
                return str(client.create_experiment(name, artifact_location, tags))
            except MlflowException:
                # Another process may have created the experiment concurrently.
                experiment = client.get_experiment_by_name(name)
                if not experiment:
                    raise
        if experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
