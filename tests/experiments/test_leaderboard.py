"""Listing and finding runs whose names MLflow's filter syntax cannot express."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.experiments import leaderboard
from pipeline.experiments.leaderboard import format_leaderboard
from pipeline.tracking.run import TrainingRun
from pipeline.tracking.run_search import find_best_runs, find_newest_run, find_run_by_name
from tests.tracking.helpers import create_record, open_empty_store

pytestmark = pytest.mark.integration


@pytest.fixture
def store(tmp_path, monkeypatch):
    return open_empty_store(tmp_path, monkeypatch)


def log_run(store, dataset_name, run_name="run"):
    run = TrainingRun(store, create_record(run_name, dataset_name))
    run.finalize_training()
    return run.run_id


def test_datasets_with_quotes_in_their_names_get_separate_tables(store):
    dataset_names = ["plain", "Bob's 5\" disks", "Bob\"s 5' disks", "Bob_s 5_ disks"]
    for dataset_name in dataset_names * 2:
        log_run(store, dataset_name)
    tables = [table.splitlines() for table in format_leaderboard(store, 20)]
    assert [lines[0] for lines in tables] == dataset_names[::-1]
    assert {len(lines) for lines in tables} == {4}  # The title, the header and two runs.


@settings(max_examples=20)
@given(name=st.text("ab'\"\\%_`; -()é\n", min_size=1, max_size=8))
@example(name="a\\")
@example(name="a' OR 'b' = 'b")
def test_any_name_finds_exactly_its_run(store, name):
    other_run_id = log_run(store, "x" * len(name), "x" * len(name))
    run_id = log_run(store, name, name)
    assert find_run_by_name(store, name).info.run_id == run_id
    assert [run.info.run_id for run in find_best_runs(store, name, 5)] == [run_id]
    assert find_newest_run(store, [name]).info.run_id == other_run_id
    store.client.delete_run(run_id)


def test_omitted_datasets_are_mentioned(store, monkeypatch):
    monkeypatch.setattr(leaderboard, "MAX_DATASETS", 2)
    log_run(store, "first")
    log_run(store, "second")
    assert "Only the" not in "".join(format_leaderboard(store, 20))
    log_run(store, "third")
    *tables, note = format_leaderboard(store, 20)
    assert [table.split()[0] for table in tables] == ["third", "second"]
    assert note.startswith("Only the 2 most recently trained datasets")
