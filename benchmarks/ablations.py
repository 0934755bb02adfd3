"""Time each custom optimization against the library code that could replace it.

Usage: ablations.py DATA [PART...]
The parts are quantizer, winograd, png, upload and augmentation. The last one needs Kornia.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import PEERS_DIRECTORY, ProjectClone, Timer, compare_timers, describe_machine
from scoring_inputs import prepare_image_directory, prepare_model_directory

import pipeline  # noqa: F401  (disables telemetry before MLflow is imported)

MNIST_OVERRIDE = "data.source=datasets/mnist.yaml"


class Patch(NamedTuple):
    """Code that replaces an optimization when it is appended to a module."""

    module_path: str
    code: str


NO_PATCH = Patch("pipeline/__init__.py", "")
ORT_QUANTIZER = Patch(
    "pipeline/export/int8/quantizer.py", (PEERS_DIRECTORY / "ort_quantizer.py").read_text()
)
PLAIN_CONVOLUTION = Patch("pipeline/models/winograd.py", "MIN_BATCH_SIZE = 1 << 30")
PILLOW_ONLY = Patch("pipeline/images/decode.py", "_decode_small_png = lambda content: None")
IN_PROCESS_UPLOAD = Patch(
    "pipeline/tracking/upload_process.py",
    "from pipeline.tracking.outbox import upload_results as upload_in_subprocess\n"
    "start_upload_process = lambda: None",
)


@contextmanager
def apply_patch(project: ProjectClone, patch: Patch) -> Iterator[None]:
    path = project.directory / patch.module_path
    original_text = path.read_text()
    path.write_text(f"{original_text}\n{patch.code}\n")
    try:
        yield
    finally:
        path.write_text(original_text)


def compare_with_patch(title: str, project: ProjectClone, patch: Patch, timer: Timer) -> None:
    def time_patched() -> float:
        with apply_patch(project, patch):
            return timer()

    compare_timers(title, {"custom": timer, "library": time_patched})


def time_stages(project: ProjectClone, *stage_names: str) -> float:
    commands = (("python", "-m", "pipeline.stages", name) for name in stage_names)
    return sum(project.run_command(*command).seconds for command in commands)


def time_scoring(project: ProjectClone, model_path: Path, image_directory: Path) -> float:
    options = ["--model", model_path, "--output", "scores.csv"]
    return project.run_command(
        "python", "-m", "pipeline", "score", image_directory, *options
    ).seconds


def benchmark_quantizer(project: ProjectClone, data_directory: Path) -> None:
    source_by_recipe = {
        "digits": "datasets/mnist.yaml",
        "cifar-fast": project.write_cifar_descriptor(),
        "photos-fast": data_directory / "photos/waste",
    }
    image_set_by_recipe = {"digits": "mnist", "cifar-fast": "cifar", "photos-fast": "photos"}
    for recipe, source in source_by_recipe.items():
        project.set_params(f"data.source={source}", f"train.recipe={recipe}")
        time_stages(project, "fetch", "preprocess", "train", "evaluate")
        image_directory = prepare_image_directory(data_directory, image_set_by_recipe[recipe])
        timers = {}
        for name, patch in {"custom": NO_PATCH, "library": ORT_QUANTIZER}.items():
            with apply_patch(project, patch):
                export_seconds = time_stages(project, "export")
            model_path = project.directory.with_name(f"{recipe}-{name}.onnx")
            shutil.copy(project.directory / "artifacts/model.onnx", model_path)
            metrics = json.dumps(project.read_json("artifacts/export.json"))
            print(f"{recipe}, {name}: export {export_seconds:.1f} s, {metrics}")
            print(f"  {read_format_reason(project)}")
            timers[name] = partial(time_scoring, project, model_path, image_directory)
        compare_timers(f"{recipe}, scoring", timers)


def read_format_reason(project: ProjectClone) -> str:
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{project.directory}/mlflow.db")
    experiment_id = client.get_experiment_by_name("pipeline").experiment_id
    (newest_run,) = client.search_runs([experiment_id], max_results=1)
    return f"{newest_run.data.tags['numbers']}: {newest_run.data.tags['numbers_reason']}"


def benchmark_winograd(project: ProjectClone, _: Path) -> None:
    """Train for one epoch on 25,000 images. Winograd convolution applies only in fp32."""

    def time_training(precision: str) -> float:
        project.set_params(f"train.precision={precision}")
        time_stages(project, "train")
        return project.read_training_record()["train_seconds"]

    project.set_params(
        f"data.source={project.write_cifar_descriptor()}", "data.val_fraction=0.5", "train.epochs=1"
    )
    time_stages(project, "fetch", "preprocess")
    compare_with_patch("fp32", project, PLAIN_CONVOLUTION, partial(time_training, "32-true"))
    compare_timers("bf16", {"library": partial(time_training, "bf16-mixed")})


def benchmark_png(project: ProjectClone, data_directory: Path) -> None:
    model_path = prepare_model_directory(data_directory, "mnist") / "model.onnx"
    image_directory = prepare_image_directory(data_directory, "mnist")
    timer = partial(time_scoring, project, model_path, image_directory)
    compare_with_patch("50,000 PNGs", project, PILLOW_ONLY, timer)


def benchmark_upload(project: ProjectClone, _: Path) -> None:
    project.run_experiment(MNIST_OVERRIDE, "train.recipe=digits-fast")
    timer = partial(time_stages, project, "evaluate", "export")
    compare_with_patch("evaluate and export", project, IN_PROCESS_UPLOAD, timer)


def benchmark_augmentation(*_: object) -> None:
    """Apply cifar-fast's shift and flip to 100 batches of 500 images."""
    import torch
    from kornia import augmentation

    from pipeline.config.recipe import AugmentationConfig
    from pipeline.training.augmentation import augment_batch

    images = torch.randint(256, (500, 32, 32, 3), dtype=torch.uint8)
    flags = torch.randint(2, (500,))
    config = AugmentationConfig(shift=2, flip=True)
    kornia_transform = torch.nn.Sequential(
        augmentation.RandomAffine(0, (2 / 32, 2 / 32), padding_mode="border", p=1),
        augmentation.RandomHorizontalFlip(),
    )
    functions = {
        "custom": lambda: augment_batch(images, flags, flags, config, torch.default_generator),
        "library": lambda: kornia_transform(images.permute(0, 3, 1, 2).float()),
    }

    def time_batches(name: str) -> float:
        start_time = time.perf_counter()
        for _ in range(100):
            functions[name]()
        return time.perf_counter() - start_time

    compare_timers("augmentation", {name: partial(time_batches, name) for name in functions})


PARTS = {
    "quantizer": benchmark_quantizer,
    "winograd": benchmark_winograd,
    "png": benchmark_png,
    "upload": benchmark_upload,
    "augmentation": benchmark_augmentation,
}


def main(data_argument: str, *part_names: str) -> None:
    data_directory = Path(data_argument).resolve()
    print(describe_machine())
    for name in part_names or PARTS:
        with tempfile.TemporaryDirectory() as temp_directory:
            PARTS[name](
                ProjectClone(Path(temp_directory, "project"), data_directory), data_directory
            )


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main(*sys.argv[1:])
