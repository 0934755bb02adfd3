"""The commands that create and inspect a project: init, recipes, summary, ui and starter."""

from pathlib import Path

import click

from pipeline.utils.errors import PipelineError


def require_project() -> None:
    """Raise PipelineError unless the working directory is the root of a project."""
    if not Path("dvc.yaml").exists():
        raise PipelineError(
            "The current directory has no dvc.yaml. Run this command in the root directory of a "
            "project, or create a project with `pipeline init DIRECTORY`."
        )


def open_project() -> None:
    """Require a project, and back up data/ so that images copied there by hand are recoverable."""
    require_project()
    from pipeline.project.data_backup import try_back_up_data

    try_back_up_data()


@click.command(name="init")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def initialize_project(directory: Path) -> None:
    """Create a training project in a directory.

    DIRECTORY becomes a Git and DVC repository with dvc.yaml, params.yaml, the bundled recipes and
    the dataset descriptors. It is created if necessary. Existing files are never overwritten.
    """
    from pipeline.project.scaffold import create_project

    create_project(directory)


@click.command(name="recipes")
def list_recipes() -> None:
    """List the project's training recipes.

    A recipe is a YAML file in recipes/ that defines a network and how to train it. To select one,
    set train.recipe in params.yaml.
    """
    open_project()
    from pipeline.cli.recipes import format_recipe_list

    print(format_recipe_list())


@click.command(name="summary")
@click.argument("recipe", required=False)
@click.option(
    "--classes",
    "class_count",
    type=click.IntRange(2),
    metavar="N",
    help="Build the network with N output classes. The default is the number of classes in the "
    "dataset that data.source selects in params.yaml.",
)
def summarize_recipe(recipe: str | None, class_count: int | None) -> None:
    """Print the layers of a recipe's network.

    The table gives each layer's output shape, receptive field, parameter count and multiply-adds.

    RECIPE is a recipe name or the path of a recipe file. The default is train.recipe in
    params.yaml.
    """
    open_project()
    from pipeline.cli.recipes import format_recipe_summary

    print(format_recipe_summary(recipe, class_count), end="")


@click.command(name="ui")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Serve the MLflow UI on this TCP port of 127.0.0.1. The default is the first free port "
    "from 5000.",
)
@click.option(
    "--browser/--no-browser",
    "open_browser",
    default=True,
    show_default=True,
    help="Open the MLflow UI in a web browser, or only print its URL.",
)
def open_mlflow_ui(port: int | None, open_browser: bool) -> None:
    """Open the MLflow web UI to browse the training runs.

    This starts a server that accepts connections from this machine only; press Ctrl-C to stop it.
    If MLFLOW_TRACKING_URI is an HTTP or HTTPS URL, the UI of that server is opened instead.
    """
    open_project()
    from pipeline.project.run_recovery import open_synchronized_store
    from pipeline.tracking.ui import serve_ui

    serve_ui(open_synchronized_store(), port, open_browser)


@click.command(name="starter")
def write_starter_data() -> None:
    """Write a small example dataset of handwritten digits.

    The images are written to data/starter-digits. Nothing is written if data/ already exists or if
    data.dvc tracks other images.
    """
    open_project()
    from pipeline.project.starter_data import set_up_starter_digits

    set_up_starter_digits()
