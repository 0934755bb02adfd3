"""The commands that evaluate and select training runs: runs, compare, sweep, promote and info."""

import re
import shlex
from typing import TYPE_CHECKING

import click

from pipeline.cli.project import open_project
from pipeline.project.paths import MODEL_FILE, PACKED_DIRECTORY, TRAINED_DIRECTORY
from pipeline.utils.errors import PipelineError
from pipeline.utils.process import optimize_imports

if TYPE_CHECKING:
    from pipeline.tracking.store import Store


@click.command(name="runs")
@click.option(
    "--top",
    "max_runs",
    type=click.IntRange(1, 50_000),
    default=20,
    show_default=True,
    metavar="N",
    help="List the N best runs for each dataset.",
)
def list_runs(max_runs: int) -> None:
    """List the training runs, ranked by validation accuracy.

    There is one table per dataset, starting with the dataset of the most recent run.
    """
    open_project()
    with optimize_imports():
        from pipeline.experiments.leaderboard import format_leaderboard
        from pipeline.project.run_recovery import open_synchronized_store

    print(*format_leaderboard(open_synchronized_store(), max_runs), sep="\n", end="")


@click.command(name="compare")
@click.argument("run_a")
@click.argument("run_b")
@click.option(
    "--split",
    type=click.Choice(["val", "test"], case_sensitive=False),
    default="val",
    show_default=True,
    help="Compare the predictions on the validation images or on the test images.",
)
@click.option(
    "--images",
    "max_images",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="List up to N images that only RUN_A classifies correctly, and up to N that only RUN_B "
    "classifies correctly.",
)
def compare_runs(run_a: str, run_b: str, split: str, max_images: int) -> None:
    """Compare the parameters and predictions of two runs.

    The output includes whether the difference in accuracy is statistically significant.

    RUN_A and RUN_B are each a run name, a run ID or a DVC experiment name.
    """
    open_project()
    with optimize_imports():
        from pipeline.experiments.comparison_report import format_run_comparison
        from pipeline.project.run_recovery import open_synchronized_store
        from pipeline.tracking.run_search import find_run_by_name

    store = open_synchronized_store()
    first_run = find_run_by_name(store, run_a)
    second_run = find_run_by_name(store, run_b)
    for line in format_run_comparison(store, first_run, second_run, split, max_images):
        print(line)


@click.command(name="sweep")
@click.argument("parameter_specs", nargs=-1, required=True, metavar="KEY=VALUES...")
@click.option(
    "--trials",
    "trial_count",
    type=click.IntRange(1, 10_000),
    default=12,
    show_default=True,
    metavar="N",
    help="Run N trials. Each trial trains one model as a DVC experiment.",
)
def sweep_parameters(parameter_specs: tuple[str, ...], trial_count: int) -> None:
    """Search for the hyperparameters with the best validation accuracy.

    KEY is a key of params.yaml: seed, data.fit or any train.* key. VALUES is a range, LOW..HIGH, or
    a comma-separated list of choices. For example:

    \b
        pipeline sweep train.lr=0.01..0.3 train.batch_size=64,128

    No combination of values is tried twice. To resume an interrupted sweep, run the same command
    again; a change to the data, the parameters, a recipe or the code starts a new sweep.
    """
    open_project()
    with optimize_imports():
        from pipeline.config.params import DATA_DIRECTORY, load_params
        from pipeline.experiments.dvc_process import run_dvc
        from pipeline.experiments.search_space import parse_search_space
        from pipeline.experiments.sweep import (
            format_trial_options,
            format_trial_settings,
            run_sweep,
        )
        from pipeline.project.installation import list_package_files
        from pipeline.project.run_recovery import open_synchronized_store
        from pipeline.project.starter_data import set_up_starter_digits

    search_space = parse_search_space(parameter_specs)
    if not load_params().data.val_fraction:
        raise PipelineError(
            "A sweep ranks its trials by validation accuracy, but data.val_fraction is 0. "
            "Increase it in params.yaml."
        )
    store = open_synchronized_store()
    if not DATA_DIRECTORY.exists():  # DVC expects the directory that data.dvc tracks.
        set_up_starter_digits()
    exit_status = run_dvc("repro", "--quiet", "preprocess")  # All trials share this output.
    if exit_status:
        raise PipelineError("The sweep cannot start, because `dvc repro preprocess` failed.")
    input_files = [PACKED_DIRECTORY / "dataset.json", *list_package_files()]
    best_trial = run_sweep(store, search_space, trial_count, input_files)
    best_parameters = " ".join(format_trial_settings(best_trial))
    print(
        f"The best trial has {best_parameters} and a validation accuracy of "
        f"{best_trial.value:.2%}. To apply it to the workspace, run:"
    )
    # Unlike `dvc exp apply`, this deletes nothing from data/. DVC's run cache supplies the model.
    print(shlex.join(["dvc", "exp", "run", *format_trial_options(best_trial)]))


@click.command(name="promote")
@click.argument("run_name", required=False, metavar="[RUN]")
@click.option(
    "--name",
    "model_name",
    metavar="NAME",
    help="Use this model name in the MLflow registry. The default is the name of the run's "
    "dataset or, with --rollback, the only model that has a champion.",
)
@click.option(
    "--margin",
    type=click.FloatRange(0, 0.5),
    default=0.005,
    show_default=True,
    metavar="FRACTION",
    help="Allow the validation accuracy to be up to this much lower than the current champion's, "
    "unless the drop is statistically significant. 0.01 is one percentage point.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Promote the model even if it is less accurate than the current champion, if any of the "
    "champion's classes were renamed or removed, or if the two have too few validation images in "
    "common to be compared.",
)
@click.option(
    "--rollback",
    is_flag=True,
    help="Restore the previous champion instead of promoting a run.",
)
def promote_model(
    run_name: str | None, model_name: str | None, margin: float, force: bool, rollback: bool
) -> None:
    """Register a run's model in MLflow and make it the champion.

    The champion is the model version that the URI models:/NAME@champion refers to. Promotion is
    refused if the validation accuracy is significantly lower than the champion's, or lower by more
    than --margin. It is also refused if the model lacks any of the champion's classes.

    RUN is a run name, a run ID or a DVC experiment name. The default is the run that trained the
    model in artifacts/.
    """
    open_project()
    with optimize_imports():
        from pipeline.experiments.promotion import get_default_model_name, promote_run
        from pipeline.formats.training_record import TrainingRecord
        from pipeline.project.run_recovery import open_synchronized_store
        from pipeline.tracking.run_search import find_run_by_name

    if model_name and not re.fullmatch(r"[\w.-]+", model_name):
        raise PipelineError(
            "--name may contain only letters, digits, dots, hyphens and underscores, "
            f"got {model_name!r}."
        )
    store = open_synchronized_store()
    if rollback:
        if run_name:
            raise PipelineError(
                f"--rollback does not accept a run, got {run_name}. Select the model with --name."
            )
        _restore_previous_champion(store, model_name)
        return
    if not run_name and not TrainingRecord.exists_in(TRAINED_DIRECTORY):
        raise PipelineError(
            f"There is no trained model in {TRAINED_DIRECTORY}. "
            "Specify a run, or run `dvc repro` to train a model."
        )
    run = find_run_by_name(store, run_name or TrainingRecord.load(TRAINED_DIRECTORY).id)
    print(promote_run(store, run, model_name or get_default_model_name(run), margin, force))


def _restore_previous_champion(store: "Store", model_name: str | None) -> None:
    from pipeline.tracking.registry import CHAMPION, list_models_with_champion, roll_back_champion

    if not model_name:
        candidates = list_models_with_champion(store)
        if len(candidates) != 1:
            raise PipelineError(
                "Select the model to roll back with --name. "
                f"Models that have a champion: {', '.join(candidates) or 'none'}."
            )
        (model_name,) = candidates
    version = roll_back_champion(store, model_name)
    print(f"Rolled back models:/{model_name}@{CHAMPION} to version {version}.")


@click.command(name="info")
@click.argument("model", default=str(MODEL_FILE))
def show_model_info(model: str) -> None:
    """Print a model's classes, metrics and source run.

    The output includes how to reproduce the model.

    MODEL is an ONNX file or an MLflow URI, such as models:/NAME@champion or runs:/RUN. The default
    is artifacts/model.onnx.
    """
    from pipeline.experiments.model_info import describe_model
    from pipeline.scoring.model_loader import load_model

    print(*describe_model(load_model(model).metadata), sep="\n")
