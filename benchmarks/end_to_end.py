"""Measure the complete pipeline: installation, accuracy, run time and reproducibility.

Usage: python benchmarks/end_to_end.py DATA

DATA/mirror contains the MNIST and CIFAR-10 files. The benchmark requires make and Chromium, and
takes about 20 minutes on 2 cores. The results are in docs/benchmarks.md.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import (
    PEERS_DIRECTORY,
    SUBPROCESS_ENVIRONMENT,
    ProjectClone,
    average_metric,
    describe_machine,
    extract_mnist,
    time_command,
)
from playwright.sync_api import sync_playwright

from pipeline.scoring.model_loader import load_model

MNIST_OVERRIDE = "data.source=datasets/mnist.yaml"
SEED_COUNT = 2
UI_COMMAND = [".venv/bin/pipeline", "ui", "--no-browser", "--port", "5057"]
UI_TIMEOUT_MILLISECONDS = 90_000
CHROMIUM_OPTIONS = ["--disable-background-networking", "--disable-component-update"]


def benchmark_fresh_clone(project: ProjectClone) -> None:
    result = project.run_command("make", "run")
    accuracy = project.read_metrics()["test_accuracy"]
    print(f"make run: {accuracy:.2%}, {result.seconds:.0f} s including installation")


def check_ui_shows_last_run(project: ProjectClone) -> None:
    run_name = project.read_training_record()["name"]
    with (
        subprocess.Popen(
            UI_COMMAND, cwd=project.directory, env=SUBPROCESS_ENVIRONMENT, stdout=subprocess.PIPE
        ) as ui_process,
        sync_playwright() as playwright,
    ):
        try:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=CHROMIUM_OPTIONS
            )
            page = browser.new_page()
            url = ui_process.stdout.readline().split()[-1].decode()
            page.goto(url)
            page.get_by_text(run_name).wait_for(timeout=UI_TIMEOUT_MILLISECONDS)
            print(f"  Chromium shows the run in the MLflow UI: {run_name}")
        finally:
            ui_process.terminate()


def benchmark_default_recipe(project: ProjectClone, dataset_name: str, override: str) -> None:
    metrics = project.run_experiment(override)
    print(
        f"{dataset_name}, default recipe: test {metrics['test_accuracy']:.2%}, "
        f"ONNX test {metrics['onnx_test_accuracy']:.2%}, "
        f"validation {metrics['val_accuracy']:.2%}, "
        f"train_seconds {metrics['train_seconds']:.1f}, "
        f"command {metrics['command_seconds']:.0f} s"
    )


def compare_with_pytorch_example(project: ProjectClone, mnist_directory: Path) -> None:
    runs = [
        project.run_experiment(MNIST_OVERRIDE, "train.recipe=digits-fast", f"seed={seed}")
        for seed in range(SEED_COUNT)
    ]
    pipeline_seconds = average_metric(runs, "command_seconds")
    peer = time_command(sys.executable, PEERS_DIRECTORY / "pytorch_example.py", mnist_directory)
    print(
        f"digits-fast, all stages: {pipeline_seconds:.1f} s; "
        f"PyTorch example: {peer.seconds:.0f} s, {peer.stdout.strip()}"
    )
    print(f"  time ratio 1/{peer.seconds / pipeline_seconds:.1f}")


def check_reproducibility(project: ProjectClone) -> None:
    """Print whether the weights and the ONNX outputs depend on the seed and nothing else."""
    weights = []
    outputs = []
    for seed in (0, 0, 1):
        project.run_experiment(f"seed={seed}")
        weights.append(project.read_file("artifacts/trained/weights.pt"))
        test_images = np.load(project.directory / "artifacts/packed/test-images.npy")
        model = load_model(project.directory / "artifacts/model.onnx")
        outputs.append(model.predict_images(test_images).probabilities.tobytes())
    for name, results in (("weights", weights), ("outputs", outputs)):
        baseline, same_seed, different_seed = results
        print(
            f"{name} equal: same seed {baseline == same_seed}, "
            f"different seed {baseline == different_seed}"
        )


def main(data_directory: Path, temp_directory: Path) -> None:
    extract_mnist(data_directory / "mirror", temp_directory)
    print(describe_machine())
    project = ProjectClone(temp_directory / "project", data_directory)
    benchmark_fresh_clone(project)
    check_ui_shows_last_run(project)
    benchmark_default_recipe(project, "MNIST", MNIST_OVERRIDE)
    compare_with_pytorch_example(project, temp_directory)
    benchmark_default_recipe(project, "CIFAR-10", f"data.source={project.write_cifar_descriptor()}")
    check_reproducibility(project)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
