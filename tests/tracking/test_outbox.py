"""The outbox: its stored format, and uploads that an artifact server rejects."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pipeline.formats.training_record import TrainingRecord
from pipeline.tracking import outbox
from pipeline.tracking.outbox import OutboxEntry, synchronize_store, upload_results
from pipeline.tracking.store import open_store
from tests.tracking.helpers import METRICS, create_record, get_run, open_empty_store

SMALL_MODEL = b"small"
LARGE_MODEL = bytes(200_000)


class ArtifactHandler(BaseHTTPRequestHandler):
    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if len(content) > self.server.max_bytes:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            return
        self.server.contents_by_name[Path(self.path).name] = content
        self.send_response(HTTPStatus.OK)
        self.end_headers()


@pytest.fixture
def artifact_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ArtifactHandler) as server:
        server.max_bytes = 100_000
        server.contents_by_name = {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(artifact_server, tmp_path, monkeypatch):
    location = f"http://127.0.0.1:{artifact_server.server_port}/api/2.0/mlflow-artifacts/artifacts"
    open_empty_store(tmp_path, monkeypatch).client.create_experiment("team", location)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    return open_store()


def upload_model(content, record=None):
    record = record or create_record()
    Path("model.onnx").write_bytes(content)
    upload_results(record, METRICS, {}, [Path("model.onnx")])
    return record


def list_entries():
    return sorted(Path(".pipeline/outbox").glob("[0-9]*"))


def is_exported(store, record):
    return "onnx_test_accuracy" in get_run(store, record).data.metrics


def test_entry_round_trips_in_the_released_format(tmp_path):
    report_file = tmp_path / "report.html"
    report_file.write_text("report")
    record = TrainingRecord("id", "name", started=0.0, params={}, provenance={}, recipe={})
    entry = OutboxEntry(record, {"val_accuracy": 0.5}, {"numbers": "fp32"}, [report_file])
    directory = tmp_path / "entry"
    directory.mkdir()

    entry.save_to_directory(directory)

    assert (directory / "facts.json").read_text() == '[{"val_accuracy": 0.5}, {"numbers": "fp32"}]'
    copied_file = directory / "files/report.html"
    assert copied_file.read_text() == "report"
    expected_entry = replace(entry, artifact_files=[copied_file])
    assert OutboxEntry.load_from_directory(directory) == expected_entry


@pytest.mark.integration
def test_rejected_upload_is_a_warning_that_blocks_no_other_run(store, artifact_server, caplog):
    rejected_record = upload_model(LARGE_MODEL)
    (entry_directory,) = list_entries()
    caplog.clear()

    synchronize_store(store)
    assert "413" in caplog.text
    assert str(entry_directory) in caplog.text
    assert is_exported(store, upload_model(SMALL_MODEL))
    rejected_run = get_run(store, rejected_record)
    assert rejected_run.info.status == "FINISHED"
    assert rejected_run.data.metrics.keys() == {"train_seconds", "val_accuracy"}

    artifact_server.max_bytes = len(LARGE_MODEL)
    synchronize_store(store)
    assert is_exported(store, rejected_record)
    assert list_entries() == []


@pytest.mark.integration
def test_queued_entry_does_not_overwrite_a_newer_export(store, artifact_server):
    record = upload_model(LARGE_MODEL)
    upload_model(LARGE_MODEL, record)
    assert len(list_entries()) == 1
    upload_model(SMALL_MODEL, record)
    artifact_server.max_bytes = len(LARGE_MODEL)
    synchronize_store(store)
    assert artifact_server.contents_by_name["model.onnx"] == SMALL_MODEL
    assert list_entries() == []


@pytest.mark.integration
def test_slow_rejection_neither_repeats_nor_starves_other_entries(
    store, artifact_server, monkeypatch
):
    monkeypatch.setattr(outbox, "FAILED_UPLOADS_TIMEOUT_SECONDS", 1e-9)
    upload_model(2 * LARGE_MODEL)
    record = upload_model(LARGE_MODEL)
    artifact_server.max_bytes = len(LARGE_MODEL)
    synchronize_store(store)
    assert not is_exported(store, record)
    synchronize_store(store)
    assert is_exported(store, record)


@pytest.mark.integration
def test_unreadable_entry_is_a_warning(store, caplog):
    upload_model(LARGE_MODEL)
    (entry_directory,) = list_entries()
    (entry_directory / "facts.json").write_text("[")
    synchronize_store(store)
    assert f"unreadable entry {entry_directory.resolve()}" in caplog.text


@pytest.mark.integration
def test_concurrent_uploads_of_one_model_create_one_run(store):
    record = create_record()
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda _: upload_results(record, METRICS, {}, []), range(4)))
    assert len(store.client.search_runs([store.experiment_id])) == 1
    assert list_entries() == []
