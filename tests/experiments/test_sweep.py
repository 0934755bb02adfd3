"""Parsing a search space, and running and resuming a sweep."""

import os
import signal
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from pipeline.experiments import sweep
from pipeline.experiments.search_space import parse_search_space
from pipeline.utils.errors import PipelineError
from tests.project.helpers import write_files
from tests.scratch_project import Project, list_executed_stages
from tests.support import wait_until


def test_search_space_parses_ranges_and_choices():
    search_space = parse_search_space(
        ["train.lr=1e-3..0.1", "train.epochs = 2..6", "train.recipe=digits, lenet5-bn"]
    )
    assert search_space["train.lr"].log is True
    assert search_space["train.epochs"].log is False
    assert search_space["train.recipe"].choices == ("digits", "lenet5-bn")


@pytest.mark.parametrize(
    "setting",
    [
        "train.lr=0.1..inf",
        "data.split_seed=0,1",
        "train.lr=3..1",
        "train.lr",
        "train.epochs=1.5..3",
    ],
)
def test_search_space_rejects_an_invalid_setting(setting):
    with pytest.raises(PipelineError):
        parse_search_space([setting])


@pytest.fixture
def dvc_trials(tmp_path, monkeypatch):
    """Replace DVC and MLflow in a sweep, and return the `-S` values of each experiment by name."""
    trials = {}

    def run_experiment(*arguments, log_file):
        trials[arguments[arguments.index("--name") + 1]] = arguments[6::2]

    files = ("params.yaml", "recipes/a.yaml", "networks/a.py", "dataset.json")
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(files, b"")))
    sweep_run_class = MagicMock()
    sweep_run_class().__enter__().attach_trial = lambda name, number: number / 100
    sweep_run_class().__exit__.return_value = False
    monkeypatch.setattr(sweep, "SweepRun", sweep_run_class)
    monkeypatch.setattr(sweep, "run_dvc", run_experiment)
    monkeypatch.setattr(sweep, "_has_dvc_experiment", trials.__contains__)
    monkeypatch.setattr(sweep, "_get_head_commit", lambda: "commit")
    return trials


def run_sweep(settings, trial_count):
    search_space = parse_search_space(settings.split())
    return sweep.run_sweep(None, search_space, trial_count, [Path("dataset.json")])


@pytest.mark.parametrize("path", ["params.yaml", "recipes/a.yaml", "networks/a.py", "dataset.json"])
def test_uncommitted_edit_starts_a_new_sweep(dvc_trials, path):
    run_sweep("train.lr=0.1,0.2", 1)
    write_files(Path(), {"networks/__pycache__/a.pyc": b"bytecode"})
    run_sweep("train.lr=0.1,0.2", 1)
    assert len(dvc_trials) == 1
    Path(path).write_text("edited")
    run_sweep("train.lr=0.1,0.2", 1)
    assert len(dvc_trials) == 2


def test_edit_during_a_sweep_stops_it(dvc_trials, monkeypatch):
    run_experiment = sweep.run_dvc

    def run_experiment_and_edit(*arguments, log_file):
        run_experiment(*arguments, log_file=log_file)
        Path("recipes/a.yaml").write_text("edited")

    monkeypatch.setattr(sweep, "run_dvc", run_experiment_and_edit)
    with pytest.raises(PipelineError, match="changed during the sweep"):
        run_sweep("train.lr=0.1,0.2", 2)
    assert len(dvc_trials) == 1


@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [
        ("train.batch_size=32,64,64", 2),
        ("train.batch_size=32,64 train.epochs=1..4", 8),
        ("train.lr=0.1..0.1", 1),
        ("train.lr=0.1..0.101", 10),
        ("seed=0..4000000000", 10),
    ],
)
def test_no_trial_is_repeated(dvc_trials, settings, expected_count):
    run_sweep(settings, 10)
    assert len(set(dvc_trials.values())) == len(dvc_trials) == expected_count


@pytest.mark.parametrize("values", ["1e-5..0.3", "0.10001..0.10004"])
def test_optuna_records_the_value_that_dvc_ran(dvc_trials, values):
    best_trial = run_sweep(f"train.lr={values}", 6)
    (setting,) = list(dvc_trials.values())[best_trial.number]
    assert float(setting.removeprefix("train.lr=")) == best_trial.params["train.lr"]


def test_sweep_needs_no_symbolic_links(dvc_trials, monkeypatch):
    monkeypatch.setattr(os, "symlink", MagicMock(side_effect=PermissionError))
    assert run_sweep("train.lr=0.1,0.2", 2).number == 1


def test_sweep_survives_failures_and_sigterm_and_its_best_trial_can_be_applied(project):
    project = Project(project.root.rename(project.root.with_name("mes essais été")))
    (project.root / "recipes/bad.yaml").write_text("input: {size: 28, channels: 1}")
    project.commit_all()
    output = project.run_command("python -m pipeline sweep train.recipe=bad --trials 2", fails=True)
    assert output.count("failed. Error: recipes/bad.yaml") == 1

    def has_second_trial_started():
        return any(run.info.run_name.endswith("-2") for run in project.list_runs())

    sweep_command = "python -m pipeline sweep train.lr=0.01..0.2 --trials 2"
    with project.start_command(sweep_command) as process:
        wait_until(has_second_trial_started, timeout=180)
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate()
        assert "Traceback" not in output
    apply_command = project.run_command(sweep_command).splitlines()[-1]

    runs = project.list_runs()
    parent_run = next(run for run in runs if "trial_val_accuracy" in run.data.metrics)
    parent_run_id = parent_run.info.run_id
    trial_runs = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent_run_id]
    assert [run.info.status for run in (parent_run, *trial_runs)] == ["FINISHED"] * 3
    for log_file in project.root.glob(f".pipeline/sweeps/{parent_run.info.run_name}-*.log"):
        assert {"fetch", "preprocess"}.isdisjoint(list_executed_stages(log_file.read_text()))

    new_image = write_files(project.root / "data", {"new.png": b"unrecorded"}) / "new.png"
    assert "train" not in list_executed_stages(project.run_command(apply_command))
    assert new_image.exists()
    assert list_executed_stages(project.run_command("dvc repro")) == []
    best_accuracy = max(run.data.metrics["val_accuracy"] for run in trial_runs)
    assert project.read_artifact_json("evaluation/metrics.json")["val_accuracy"] == best_accuracy
