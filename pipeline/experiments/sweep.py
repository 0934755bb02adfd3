"""Implement `pipeline sweep`: an Optuna search in which each trial is a DVC experiment."""

import hashlib
import logging
import subprocess
from collections.abc import Sequence
from pathlib import Path

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from pipeline.config.params import PARAMS_FILE
from pipeline.config.project_root import get_state_directory
from pipeline.experiments.dvc_process import run_dvc
from pipeline.experiments.search_space import SearchSpace, format_distribution
from pipeline.experiments.trial_sampling import sample_params
from pipeline.tracking.provenance import CODE_PATHS, get_git_state
from pipeline.tracking.store import Store
from pipeline.tracking.sweep_run import SweepRun
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import hash_file

logger = logging.getLogger(__name__)


def run_sweep(
    store: Store, search_space: SearchSpace, trial_count: int, input_files: Sequence[Path]
) -> FrozenTrial:
    """Run or resume a sweep until `trial_count` trials have finished, and return the best trial.

    `input_files` change whenever the data or the installed package does.
    """
    fingerprint = compute_input_fingerprint(input_files)
    sweep_name = compute_sweep_name(search_space, fingerprint, _get_head_commit())
    sweeps_directory = get_state_directory("sweeps")
    try:
        lock = FileLock(sweeps_directory / f"{sweep_name}.lock").acquire(timeout=0)
    except Timeout as error:
        raise PipelineError(f"{sweep_name} is already running in another process.") from error
    study = _open_study(sweep_name, sweeps_directory / f"{sweep_name}.log")
    run_params = {key: format_distribution(value) for key, value in search_space.items()}
    with lock, SweepRun(store, sweep_name, run_params) as parent_run:
        while (trial_index := _count_finished_trials(study)) < trial_count:
            experiment_name = f"{sweep_name}-{trial_index + 1}"
            # An interrupted trial is already in the study, and resumes with the same parameters.
            if trial_index == len(study.trials) and not _add_trial(study, search_space):
                logger.info(f"All {trial_index} combinations of the values have been tried.")
                break
            if compute_input_fingerprint(input_files) != fingerprint:
                raise PipelineError(
                    "The data, params.yaml, a recipe or the code changed during the sweep, so "
                    "further trials would not be comparable. Undo the change to resume the sweep, "
                    "or keep it to start a new one, and run the command again."
                )
            _run_trial(study, study.trials[trial_index], experiment_name, trial_count, parent_run)
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise PipelineError(f"All trials failed. Their logs are in {sweeps_directory}.")
        return study.best_trial


def compute_input_fingerprint(input_files: Sequence[Path]) -> str:
    """Return a hash of `input_files` and of the project's code and parameters, committed or not."""
    project_files = [
        file
        for path in (PARAMS_FILE, *map(Path, CODE_PATHS))
        for file in (path, *path.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    ]
    # The paths of the installed package are omitted, because they change if the project moves.
    digests = [f"{file.as_posix()} {hash_file(file)}" for file in project_files]
    digests += map(hash_file, input_files)
    return hashlib.sha256(ascii(sorted(digests)).encode()).hexdigest()


def compute_sweep_name(search_space: SearchSpace, input_fingerprint: str, commit: str) -> str:
    """Return a name derived from the sweep's inputs, so that the same command resumes it."""
    hash_input = (sorted(search_space.items()), input_fingerprint, commit)
    digest = hashlib.sha256(ascii(hash_input).encode()).hexdigest()
    return f"sweep-{digest[:6]}"


def format_trial_settings(trial: FrozenTrial) -> list[str]:
    return [f"{key}={value}" for key, value in trial.params.items()]


def format_trial_options(trial: FrozenTrial) -> list[str]:
    """Return the arguments of `dvc exp run` that set the trial's parameters."""
    return [argument for setting in format_trial_settings(trial) for argument in ("-S", setting)]


def _open_study(sweep_name: str, journal_file: Path) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The default lock is a symbolic link, which needs a privilege on Windows and fails on exFAT.
    backend = JournalFileBackend(str(journal_file), JournalFileOpenLock(str(journal_file)))
    return optuna.create_study(
        storage=optuna.storages.JournalStorage(backend),
        study_name=sweep_name,
        direction="maximize",
        load_if_exists=True,
    )


def _add_trial(study: optuna.Study, search_space: SearchSpace) -> bool:
    """Add a running trial with untried values to `study`, or return False if none remain."""
    params = sample_params(search_space, study.trials)
    if params is None:
        return False
    study.add_trial(
        optuna.trial.create_trial(
            state=TrialState.RUNNING, params=params, distributions=search_space
        )
    )
    return True


def _run_trial(
    study: optuna.Study,
    trial: FrozenTrial,
    experiment_name: str,
    trial_count: int,
    parent_run: SweepRun,
) -> None:
    """Run the trial's DVC experiment unless it exists, and report the result to `study`."""
    settings = format_trial_settings(trial)
    log_file = get_state_directory("sweeps") / f"{experiment_name}.log"
    if not _has_dvc_experiment(experiment_name):
        options = format_trial_options(trial)
        run_dvc("exp", "run", "--temp", "--name", experiment_name, *options, log_file=log_file)
    val_accuracy = parent_run.attach_trial(experiment_name, trial.number + 1)
    if val_accuracy is not None and _has_dvc_experiment(experiment_name):
        study.tell(trial.number, val_accuracy)
        outcome = f"validation accuracy {val_accuracy:.2%}"
    else:
        study.tell(trial.number, state=TrialState.FAIL)
        outcome = f"failed. {_describe_failure(log_file)}"
    logger.info(f"Trial {trial.number + 1} of {trial_count}, {' '.join(settings)}: {outcome}")


def _describe_failure(log_file: Path) -> str:
    """Return the first error message of a stage or of DVC, or else a reference to the log."""
    for line in log_file.read_text(errors="replace").splitlines():
        if line.lower().startswith("error:"):
            return line
    return f"See {log_file}"


def _count_finished_trials(study: optuna.Study) -> int:
    return sum(trial.state.is_finished() for trial in study.trials)


def _has_dvc_experiment(experiment_name: str) -> bool:
    command = ["git", "for-each-ref", f"refs/exps/*/*/{experiment_name}"]
    return bool(subprocess.check_output(command))


def _get_head_commit() -> str:
    commit = get_git_state().get("git_commit")
    if not commit:
        raise PipelineError("DVC experiments require a Git commit. Commit the project first.")
    return commit
