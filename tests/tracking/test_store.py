"""Opening the MLflow store, and reporting its errors without credentials."""

import pytest

from pipeline.experiments.promotion import promote_run
from pipeline.tracking.model_uri import download_model
from pipeline.tracking.store import TrackingError, open_store
from pipeline.utils.errors import redact_credentials
from tests.scratch_project import Project
from tests.support import find_free_port
from tests.tracking.helpers import create_predictions, log_exported_run, open_empty_store


@pytest.mark.integration
def test_processes_that_create_the_store_concurrently_share_it(tmp_path):
    code = "from pipeline.tracking.store import open_store; print(open_store().experiment_id)"
    processes = [Project(tmp_path).start_command(f"python -c '{code}'") for _ in range(2)]
    for process in processes:
        output, _ = process.communicate()
        assert output == "1\n"
    assert {path.name for path in tmp_path.iterdir()} <= {"mlflow.db", "mlflow.db.lock"}


@pytest.mark.integration
def test_project_path_may_contain_uri_syntax(tmp_path, monkeypatch):
    root = tmp_path / "a%20b?c=d#é 100%"
    root.mkdir()
    monkeypatch.chdir(root)
    store = open_store()
    run = log_exported_run(store, "run", "ab", create_predictions("ab", "ab"))
    promote_run(store, run, "digits", margin=0, force=False)
    expected_bytes = (root / "mlartifacts" / run.info.run_id / "artifacts/model.onnx").read_bytes()
    assert download_model("runs:/run") == expected_bytes
    assert download_model("models:/digits@champion") == expected_bytes
    assert list(tmp_path.iterdir()) == [root]


@pytest.mark.integration
def test_query_of_a_sqlite_uri_is_not_part_of_the_file_name(tmp_path, monkeypatch):
    experiment_id = open_empty_store(tmp_path, monkeypatch).experiment_id
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db?timeout=60")
    assert open_store(create=False).experiment_id == experiment_id


@pytest.mark.integration
def test_deleted_experiment_is_replaced_by_one_new_experiment(tmp_path, monkeypatch):
    original_store = open_empty_store(tmp_path, monkeypatch)
    original_store.client.delete_experiment(original_store.experiment_id)
    new_experiment_id = open_store().experiment_id
    assert new_experiment_id != original_store.experiment_id
    assert open_store().experiment_id == new_experiment_id


def test_unreachable_server_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(TrackingError, match=r"MLflow at http://127\.0\.0\.1") as error:
        open_store()
    assert "secret" not in str(error.value)


def test_redaction_removes_passwords_and_tokens_from_uris():
    text = "postgresql://me:s3cr@t@db/x?sslmode=require&password=s3cr and http://db/?a_token=s3cr"
    redacted_text = redact_credentials(text)
    assert "s3cr" not in redacted_text
    assert "db/x?sslmode=require" in redacted_text
