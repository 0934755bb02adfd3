"""Time every command and stage on small and large inputs.

Usage: python benchmarks/commands.py DATA [PART...]

The parts run in this order, and all of them run by default:
    small    every command and stage on the default dataset
    store    the commands that query MLflow, with 5,000 runs in the store; requires `small`
    fashion  the stages on Fashion-MNIST
    classes  the stages and the scorer on 10,000 PNG files in 200 classes
"""

import shutil
import sqlite3
import sys
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

from harness import ProjectClone, describe_machine
from scoring_inputs import FASHION_TEST_IMAGES_PATH

STAGES = ("fetch", "preprocess", "train", "evaluate", "export")
MLFLOW_RUN_TABLES = ("runs", "params", "tags", "metrics", "latest_metrics")
STORE_RUN_COUNT = 5000
CLASS_COUNT = 200
IMAGES_PER_CLASS = 50
SCORER_API_CODE = (
    "from pipeline import Scorer; "
    "list(Scorer('artifacts/model.onnx').score(['data/starter-digits']))"
)


def print_time(seconds: float, description: str) -> None:
    print(f"  {seconds:6.2f} s  {description}", flush=True)


def time_commands(project: ProjectClone, *commands: str) -> None:
    for command in commands:
        print_time(project.run_command(*command.split()).seconds, command)


def time_stages(project: ProjectClone, *overrides: str) -> None:
    """Time all five stages through DVC, each stage alone, and DVC with nothing to run."""
    metrics = project.run_experiment(*overrides)
    time_commands(project, *(f"python -m pipeline.stages {stage}" for stage in STAGES))
    print_time(metrics["command_seconds"], f"dvc exp run, {metrics['train_seconds']} s of training")
    project.run_command("dvc", "commit", "--force")
    time_commands(project, "dvc repro", "dvc status")


def benchmark_small_dataset(project: ProjectClone) -> None:
    time_commands(
        project,
        "pipeline --help",
        "pipeline recipes",
        "pipeline summary",
        "pipeline starter",
        f"pipeline init {project.directory}-new",
    )
    time_stages(project, "train.recipe=digits-fast")
    time_commands(
        project, "pipeline info", "pipeline score data/starter-digits", "dvc metrics show"
    )
    result = project.run_command("python", "-c", SCORER_API_CODE)
    print_time(result.seconds, "Scorer.score on the same directory")
    time_commands(project, "pipeline runs")


def duplicate_last_run(project: ProjectClone, copy_count: int) -> list[str]:
    """Copy the last run's rows in the MLflow database, and return the new run IDs."""
    training_id = project.read_training_record()["id"]
    new_ids = [uuid.uuid4().hex for _ in range(copy_count)]
    with closing(sqlite3.connect(project.directory / "mlflow.db")) as database, database:
        ((run_id,),) = database.execute("SELECT run_uuid FROM tags WHERE value = ?", [training_id])
        for table in MLFLOW_RUN_TABLES:
            cursor = database.execute(f"SELECT * FROM {table} WHERE run_uuid = ?", [run_id])
            rows = cursor.fetchall()
            copied_rows = (
                [new_id if value in (run_id, training_id) else value for value in row]
                for new_id in new_ids
                for row in rows
            )
            placeholders = ", ".join("?" for _ in cursor.description)
            database.executemany(f"INSERT INTO {table} VALUES ({placeholders})", copied_rows)
    return new_ids


def benchmark_large_store(project: ProjectClone) -> None:
    run_ids = duplicate_last_run(project, STORE_RUN_COUNT)
    time_commands(
        project,
        "pipeline runs",
        f"pipeline compare {run_ids[0][:12]} {run_ids[1][:12]}",
        "pipeline promote --force",
        "python -m pipeline.stages train",
    )


def benchmark_fashion_mnist(project: ProjectClone) -> None:
    shutil.copytree(FASHION_TEST_IMAGES_PATH.parent, project.cache_directory / "fashion-mnist")
    time_stages(project, "data.source=datasets/fashion-mnist.yaml", "train.recipe=digits-fast")


def benchmark_many_classes(project: ProjectClone, data_directory: Path) -> None:
    """Time a dataset made by splitting each class of the CIFAR-10 test set into 20 classes."""
    image_directory = project.directory.with_name("classes")
    paths = sorted(data_directory.glob("cifar10-png/test/*/*.png"))
    for index, path in enumerate(paths[: CLASS_COUNT * IMAGES_PER_CLASS]):
        class_directory = image_directory / f"class-{index // IMAGES_PER_CLASS}"
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory / f"{index}.png")
    time_stages(
        project, f"data.source={image_directory}", "train.recipe=cifar-fast", "train.epochs=1"
    )
    time_commands(project, f"pipeline score {image_directory} --output scores.csv")


def main(data_directory: Path, selected_parts: list[str]) -> None:
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_directory:
        project = ProjectClone(Path(temp_directory, "project"), data_directory)
        benchmarks = {
            "small": lambda: benchmark_small_dataset(project),
            "store": lambda: benchmark_large_store(project),
            "fashion": lambda: benchmark_fashion_mnist(project),
            "classes": lambda: benchmark_many_classes(project, data_directory),
        }
        for part, run_benchmark in benchmarks.items():
            if not selected_parts or part in selected_parts:
                print(part)
                run_benchmark()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
