"""Check the GPU targets, and exit with status 1 if one is missed.

  cifar-94  at least 94.0%, in at most 0.7 of airbench94's warm time; first run under 10 s
  cifar-96  at least 96.0%, in at most 24 s
  tests     `pytest -m gpu` passes
  stages    digits, photos and photos-best go through all five stages
  scoring   scoring takes at most 1.2 times the slower of decoding alone and inference alone

PACKED is a copy of artifacts/packed, made for CIFAR-10 with data.val_fraction=0. Only `stages`
needs DVC and MLflow, and only `scoring` needs onnxruntime-gpu.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
from gpu_stages import run_stages
from harness import PEERS_DIRECTORY, REPOSITORY_ROOT, Metrics

from pipeline.config.recipe import Recipe, load_recipe
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.models.inference import run_inference
from pipeline.training.device import select_device
from pipeline.training.plan import plan_training
from pipeline.training.trainer import train_network
from pipeline.utils.log import configure_logging
from pipeline.utils.process import handle_exit

CPU_CHECK_IMAGE_COUNT = 200
MIN_CPU_AGREEMENT = 0.98


class Summary(NamedTuple):
    accuracy: float
    first_seconds: float
    warm_seconds: float


class Result(NamedTuple):
    passed: bool | None  # None if it was not measured
    detail: str


def train_and_test(dataset: PackedDataset, recipe: Recipe, seed: int, accelerator: str) -> Metrics:
    """Time the training and the test together, as airbench's rules require."""
    result = train_network(dataset, recipe, seed, select_device(accelerator), lambda *_: None)
    test = dataset.splits["test"]
    start_time = time.perf_counter()
    outputs = run_inference(result.network, test.images, accelerator, "", recipe.views)
    seconds = result.seconds + time.perf_counter() - start_time
    predictions = outputs.logits.argmax(1)
    cpu_images = test.images[:CPU_CHECK_IMAGE_COUNT]
    cpu_logits = run_inference(result.network, cpu_images, "cpu", "", recipe.views).logits
    if (cpu_logits.argmax(1) == predictions[: len(cpu_images)]).mean() < MIN_CPU_AGREEMENT:
        sys.exit("The same weights give different predictions on the GPU and on the CPU.")
    return {
        "accuracy": float((predictions == test.labels).mean()),
        "single_view": float((outputs.single_view_logits.argmax(1) == test.labels).mean()),
        "seconds": seconds,
    }


def summarize_runs(name: str, runs: list[Metrics]) -> Summary:
    """The median excludes one-off costs that reach a second run, such as recompilation."""
    summary = Summary(
        accuracy=mean(run["accuracy"] for run in runs),
        first_seconds=runs[0]["seconds"],
        warm_seconds=median(run["seconds"] for run in runs[1:] or runs),
    )
    each_run = ", ".join(f"{run['accuracy']:.2%} in {run['seconds']:.2f} s" for run in runs)
    single_view = mean(run["single_view"] for run in runs)
    print(f"{name}: {summary.accuracy:.3%}, single view {single_view:.2%} ({each_run})", flush=True)
    return summary


def measure_airbench(options: argparse.Namespace) -> Summary:
    arguments = [options.airbench, options.packed, str(options.seeds)]
    output = subprocess.check_output([sys.executable, PEERS_DIRECTORY / "airbench.py", *arguments])
    return summarize_runs("airbench94", json.loads(output))


def measure_recipe(name: str, seed_count: int, options: argparse.Namespace) -> Summary:
    dataset = PackedDataset.load(options.packed)
    dataset = replace(dataset, splits=dataset.splits | {"val": dataset.splits["val"][:0]})
    recipe = load_recipe(REPOSITORY_ROOT / f"recipes/{name}.yaml")
    overrides = {"epochs": options.epochs}
    recipe = plan_training(recipe, len(dataset.splits["train"]), options.device, overrides).recipe
    runs = [train_and_test(dataset, recipe, seed, options.device) for seed in range(seed_count)]
    return summarize_runs(name, runs)


def check_cifar_94(options: argparse.Namespace) -> Iterator[Result]:
    summary = measure_recipe("cifar-94", options.seeds, options)
    yield Result(summary.accuracy >= 0.94, f"accuracy {summary.accuracy:.3%}")
    yield Result(summary.first_seconds < 10, f"first run {summary.first_seconds:.2f} s")
    if not options.airbench:
        yield Result(None, f"warm {summary.warm_seconds:.2f} s; the ratio needs --airbench")
        return
    baseline = measure_airbench(options)
    ratio = summary.warm_seconds / baseline.warm_seconds
    times = f"warm {summary.warm_seconds:.2f} s, airbench94 {baseline.warm_seconds:.2f} s"
    yield Result(ratio <= 0.7, f"{times}, ratio {ratio:.2f}")


def check_cifar_96(options: argparse.Namespace) -> Iterator[Result]:
    summary = measure_recipe("cifar-96", options.cifar_96_seeds, options)
    yield Result(summary.accuracy >= 0.96, f"accuracy {summary.accuracy:.3%}")
    yield Result(summary.warm_seconds <= 24, f"{summary.warm_seconds:.2f} s")


def check_tests(_: argparse.Namespace) -> Iterator[Result]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        print(process.stdout)
    last_line = process.stdout.strip().rpartition("\n")[2]
    yield Result(process.returncode == 0 and "passed" in last_line, last_line)


def check_stages(options: argparse.Namespace) -> Iterator[Result]:
    """The three projects run concurrently, so their times are upper bounds."""
    sources = {"digits": Path("datasets/mnist-5k.yaml")}
    if options.photos:
        sources |= dict.fromkeys(["photos", "photos-best"], options.photos.resolve())
    else:
        yield Result(None, "photos and photos-best need --photos")
    with ThreadPoolExecutor() as executor:
        futures = {
            name: executor.submit(run_stages, name, source, options.work / name, options.device)
            for name, source in sources.items()
        }
    for name, future in futures.items():
        yield Result(future.result().passed, f"{name}: {future.result().summary}")


def check_scoring(options: argparse.Namespace) -> Iterator[Result]:
    model_path = options.work / "photos/artifacts/model.fp32.onnx"
    if not options.photos or not model_path.exists():
        yield Result(None, "needs --photos, and the model that the stages check exports")
        return
    script = REPOSITORY_ROOT / "benchmarks/gpu_scoring.py"
    command = [sys.executable, script, model_path, options.photos, options.device]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        yield Result(False, process.stderr.strip().rpartition("\n")[2])
        return
    metrics = json.loads(process.stdout)
    ratio = metrics["scoring"] / max(metrics["decoding"], metrics["inference"])
    times = ", ".join(f"{key} {metrics[key]:.2f} s" for key in ("scoring", "decoding", "inference"))
    yield Result(ratio <= 1.2, f"{times}, ratio {ratio:.2f}")
    agreement = metrics["cpu_agreement"]
    yield Result(agreement >= 0.99, f"{agreement:.1%} of labels match the CPU's")


CHECKS = {
    "cifar-94": check_cifar_94,  # first, so that its first run includes CUDA's initialization
    "cifar-96": check_cifar_96,
    "tests": check_tests,
    "stages": check_stages,
    "scoring": check_scoring,
}


def main(options: argparse.Namespace) -> None:
    # Empty by default, so that airbench94's first run includes its compilation.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(options.work / "inductor")
    select_device(options.device)  # raises if there is no such device
    results = [
        (name, result)
        for name, check in CHECKS.items()
        if name in options.checks
        for result in check(options)
    ]
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{device_name}, torch {torch.__version__}")
    for name, result in results:
        status = {True: "passed", False: "FAILED", None: "skipped"}[result.passed]
        print(f"{status:8}{name:10}{result.detail}")
    sys.exit(any(result.passed is False for _, result in results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("packed", type=Path, metavar="PACKED")
    parser.add_argument("--airbench", type=Path, help="airbench94_muon.py, from a clone")
    parser.add_argument("--photos", type=Path, help="a directory of labeled JPEG files")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--seeds", type=int, default=5, help="for cifar-94 and airbench94")
    parser.add_argument("--cifar-96-seeds", type=int, default=2)
    parser.add_argument("--epochs", type=int, help="fewer, for a quick check")
    parser.add_argument("--device", default="cuda", help="cpu tries the script itself")
    configure_logging()
    with tempfile.TemporaryDirectory() as temp_directory, handle_exit():
        work_help = "keeps the projects and airbench94's compilation cache; by default, temporary"
        parser.add_argument("--work", type=Path, default=temp_directory, help=work_help)
        main(parser.parse_args())
