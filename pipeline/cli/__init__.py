"""The `pipeline` command line.

Commands import their dependencies inside the function, so that `--help` and scoring start fast.
"""

import io
import sys

import click

from pipeline.cli import data, experiments, project, score
from pipeline.utils.log import configure_logging
from pipeline.utils.process import handle_exit

COMMANDS = [
    data.back_up_images,
    data.import_images,
    data.restore_images,
    experiments.compare_runs,
    experiments.list_runs,
    experiments.promote_model,
    experiments.show_model_info,
    experiments.sweep_parameters,
    project.initialize_project,
    project.list_recipes,
    project.open_mlflow_ui,
    project.summarize_recipe,
    project.write_starter_data,
    score.score_images,
]


@click.group(name="pipeline", commands=COMMANDS, context_settings={"max_content_width": 100})
def dispatch_command() -> None:
    """Score images with a trained classifier, and manage its training runs.

    To train a model, run `dvc repro` in a project directory. To see the options of a command, run
    `pipeline COMMAND --help`.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or class name may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    configure_logging()
    with handle_exit():
        dispatch_command(prog_name="pipeline")
