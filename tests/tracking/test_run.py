"""Logging training runs and scoring jobs."""

import pytest
from mlflow.store.tracking.dbmodels.models import SqlDataset
from sqlalchemy.orm import Session

from pipeline.tracking import heartbeat
from pipeline.tracking.run import TrainingRun
from pipeline.tracking.scoring_run import log_scoring_job
from tests.tracking.helpers import create_record, get_run, open_empty_store

pytestmark = pytest.mark.integration


@pytest.fixture
def store(tmp_path, monkeypatch):
    return open_empty_store(tmp_path, monkeypatch)


def raise_connection_error(*_, **__):
    raise ConnectionError("The store is unreachable.")


@pytest.mark.parametrize("method_name", ["log_batch", "log_inputs", "log_dict", "get_run"])
def test_tracking_error_during_training_is_only_a_warning(store, method_name, monkeypatch, caplog):
    monkeypatch.setattr(store.client, method_name, raise_connection_error)
    with TrainingRun(store, create_record()).track_training():
        pass
    assert "Nothing is lost" in caplog.text


def test_tracking_error_after_a_scoring_job_is_only_a_warning(store, monkeypatch, caplog):
    monkeypatch.setattr(store.client, "create_run", raise_connection_error)
    log_scoring_job(store, {"input": "images"}, {}, {}, elapsed_seconds=1, error_message="")
    assert "The store is unreachable" in caplog.text


def test_runs_that_log_a_new_dataset_concurrently_both_finish(store, monkeypatch):
    records = [create_record(), create_record()]
    add_all = Session.add_all

    def add_after_other_run(session, rows):
        """Log the other run between MLflow's search for the dataset and its insert."""
        rows = list(rows)
        if any(isinstance(row, SqlDataset) for row in rows):
            monkeypatch.setattr(Session, "add_all", add_all)
            TrainingRun(store, records[1]).finalize_training()
        add_all(session, rows)

    monkeypatch.setattr(Session, "add_all", add_after_other_run)
    TrainingRun(store, records[0]).finalize_training()
    for record in records:
        run = get_run(store, record)
        assert run.info.status == "FINISHED"
        assert [entry.dataset.name for entry in run.inputs.dataset_inputs] == ["digits"]


def test_run_that_finishes_during_the_search_for_dead_runs_stays_finished(store, monkeypatch):
    record = create_record()
    run = TrainingRun(store, record)

    def finish_run_and_exit(_heartbeat):
        run.finalize_training()
        return True

    monkeypatch.setattr(heartbeat.Heartbeat, "is_process_dead", finish_run_and_exit)
    heartbeat.terminate_dead_runs(store)
    assert get_run(store, record).info.status == "FINISHED"
