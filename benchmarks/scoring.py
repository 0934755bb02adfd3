"""Compare the scorer with its peers and with a lower bound on its run time.

Usage: python benchmarks/scoring.py DATA [PART...]

The parts run in this order, and all of them run by default:
    speed      jobs of a few seconds, compared with the peers and the lower bound
    long       jobs in which start-up time is negligible, compared with the lower bound
    one        the latency for a single image
    size       time and memory for 100,000 and 1,000,000 files in one directory
    kills      whether a killed and resumed job writes the same bytes as an uninterrupted job
    unknown    the fraction of images with the status `unknown`, in and out of distribution
    agreement  the agreement between the int8 and fp32 models

To include the Ultralytics peer, run `pip install --no-deps --target DIRECTORY ultralytics` and
set the environment variable ULTRALYTICS to DIRECTORY.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness import (
    PEERS_DIRECTORY,
    SUBPROCESS_ENVIRONMENT,
    Timer,
    compare_timers,
    describe_machine,
    measure_resource_usage,
    time_command,
)
from scoring_inputs import prepare_image_directory, prepare_model_directory
from scoring_metrics import build_score_command, measure_fp32_agreement, measure_unknown_fraction

from pipeline.utils.cpu import disable_library_threads


class ScoringCase(NamedTuple):
    image_set_name: str
    model_name: str


SHORT_JOB_CASES = [
    ScoringCase("mnist", "mnist"),
    ScoringCase("cifar", "cifar"),
    ScoringCase("photos", "photos-fast"),
    ScoringCase("unseen", "photos-fast"),
    ScoringCase("camera", "photos-fast"),
    ScoringCase("photos", "resnet18"),
    ScoringCase("unseen", "resnet18"),
    ScoringCase("camera", "resnet18"),
]
LONG_JOB_CASES = [
    ScoringCase("mnist-300k", "mnist"),
    ScoringCase("cifar-60k", "cifar"),
    ScoringCase("photos-10k", "photos-fast"),
    ScoringCase("camera-1k", "photos-fast"),
]
SINGLE_IMAGE_CASES = [
    ScoringCase("mnist", "mnist"),
    ScoringCase("cifar", "cifar"),
    ScoringCase("photos", "photos-fast"),
    ScoringCase("photos", "resnet18"),
    ScoringCase("photos", "photos"),
]
AGREEMENT_CASES = [ScoringCase("mnist-test", "mnist"), ScoringCase("cifar", "cifar")]
KILL_COUNT = 20
# The sample is large because int8 inference time depends on the fp32 fallback rate.
INFERENCE_SAMPLE_SIZE = 1000


def create_command_timer(*command: object, **environment: Any) -> Timer:
    return lambda: time_command(*command, **environment).seconds


def time_worker_pool(process_chunk: Callable[[Any], object], items: list[Any]) -> float:
    """Return the seconds that a warmed-up worker pool takes to process `items`."""
    from pipeline.utils.workers import WorkerPool, split_into_chunks

    def process_and_discard(chunk: list[Any]) -> list[Any]:
        process_chunk(chunk)
        return []  # The lower bound excludes the transfer of results between processes.

    chunk_size = max(8, min(256, len(items) // 100))
    with WorkerPool(process_and_discard, on_crash=str) as pool:
        warm_up_chunk = items[:1]
        list(pool.map([warm_up_chunk]))
        start_time = time.perf_counter()
        list(pool.map(split_into_chunks(items, chunk_size)))
        return time.perf_counter() - start_time


def measure_lower_bound(model_path: Path, image_directory: Path) -> float:
    """Return the decoding time plus the inference time, each on all cores and without start-up."""
    import numpy as np

    from pipeline.scoring.model_loader import load_model
    from pipeline.scoring.predictor import ImageLoader

    model = load_model(model_path, thread_count=1)
    paths = sorted(str(path) for path in image_directory.iterdir())
    load_images = ImageLoader(model.metadata.input, os.getcwd())
    sample = np.array([loaded.image for loaded in load_images(paths[:INFERENCE_SAMPLE_SIZE])])
    sample_indices = (np.arange(len(paths)) % len(sample)).tolist()
    decoding_seconds = time_worker_pool(load_images, paths)
    inference_seconds = time_worker_pool(
        lambda indices: model.predict_images(sample[indices]), sample_indices
    )
    return decoding_seconds + inference_seconds


def create_scorer_timers(
    model_directory: Path, image_directory: Path, output_path: Path
) -> dict[str, Timer]:
    """Return timers for `pipeline score` and for its lower bound, with each model file."""
    timers = {}
    for model_path in sorted(model_directory.glob("*.onnx")):
        command = build_score_command(model_path, image_directory, output_path)
        timers[model_path.name] = create_command_timer(*command)
        timers[f"{model_path.name} lower bound"] = partial(
            measure_lower_bound, model_path, image_directory
        )
    return timers


def create_ultralytics_timer(fp32_path: Path, image_directory: Path, output_path: Path) -> Timer:
    """Return a timer for Ultralytics. Its model and settings are written beside `output_path`."""
    command = [sys.executable, PEERS_DIRECTORY / "ultralytics_predict.py"]
    adapted_path = output_path.with_name("adapted.onnx")
    time_command(*command, "adapt", fp32_path, adapted_path)
    return create_command_timer(
        *command,
        adapted_path,
        image_directory,
        output_path,
        PYTHONPATH=os.environ["ULTRALYTICS"],
        YOLO_CONFIG_DIR=str(output_path.parent),
    )


def benchmark_short_jobs(data_directory: Path, output_path: Path) -> None:
    for image_set_name, model_name in SHORT_JOB_CASES:
        image_directory = prepare_image_directory(data_directory, image_set_name)
        model_directory = prepare_model_directory(data_directory, model_name)
        # Fill the page cache. Otherwise, only the first timer would include disk reads.
        for path in image_directory.iterdir():
            path.read_bytes()
        fp32_path = model_directory / "model.fp32.onnx"
        peer_arguments = (fp32_path, image_directory, output_path)
        timers = {}
        timers["plain loop"] = create_command_timer(
            sys.executable, PEERS_DIRECTORY / "plain_loop.py", *peer_arguments
        )
        if image_set_name != "mnist" and os.environ.get("ULTRALYTICS"):
            timers["Ultralytics"] = create_ultralytics_timer(*peer_arguments)
        timers |= create_scorer_timers(model_directory, image_directory, output_path)
        compare_timers(f"{image_set_name} images, {model_name} model", timers)


def benchmark_long_jobs(data_directory: Path, output_path: Path) -> None:
    for image_set_name, model_name in LONG_JOB_CASES:
        model_directory = prepare_model_directory(data_directory, model_name)
        image_directory = prepare_image_directory(data_directory, image_set_name)
        timers = create_scorer_timers(model_directory, image_directory, output_path)
        compare_timers(image_set_name, timers)


def benchmark_single_image(data_directory: Path, _output_path: Path) -> None:
    timers = {}
    import_statement = "import onnxruntime, numpy, PIL.Image"
    for code in (import_statement, f"{import_statement}, cv2"):
        timers[code] = create_command_timer(sys.executable, "-c", code)
    for image_set_name, model_name in SINGLE_IMAGE_CASES:
        image_path = min(prepare_image_directory(data_directory, image_set_name).iterdir())
        model_path = prepare_model_directory(data_directory, model_name) / "model.onnx"
        timers[model_name] = create_command_timer(*build_score_command(model_path, image_path, "-"))
    compare_timers("one image", timers, round_count=15)


def benchmark_large_directories(data_directory: Path, output_path: Path) -> None:
    model_path = prepare_model_directory(data_directory, "mnist") / "model.onnx"
    for image_set_name in ("100k", "1m"):
        image_directory = prepare_image_directory(data_directory, image_set_name)
        command = build_score_command(model_path, image_directory, output_path)
        usage = measure_resource_usage(*command)
        print(
            f"{image_set_name} files in one directory: "
            f"{usage.seconds:.1f} s, {usage.peak_megabytes:.0f} MB"
        )


def check_resume_after_kill(data_directory: Path, output_path: Path) -> None:
    model_path = prepare_model_directory(data_directory, "mnist") / "model.onnx"
    image_directory = prepare_image_directory(data_directory, "mnist")
    expected_path = output_path.with_name("uninterrupted.csv")
    resumed_path = output_path.with_name("resumed.csv")
    baseline = time_command(*build_score_command(model_path, image_directory, expected_path))

    command = build_score_command(model_path, image_directory, resumed_path)
    rng = random.Random(0)
    kill_count = 0
    identical_count = 0
    while kill_count < KILL_COUNT:
        resumed_path.unlink(missing_ok=True)
        with subprocess.Popen(
            command, env=SUBPROCESS_ENVIRONMENT, stderr=subprocess.DEVNULL
        ) as process:
            time.sleep(rng.uniform(0, baseline.seconds))
            process.kill()
        if process.returncode == 0:  # The job finished before the signal.
            continue
        kill_count += 1
        time_command(*command)
        if resumed_path.read_bytes() == expected_path.read_bytes():
            identical_count += 1
    print(
        f"{identical_count} of {kill_count} killed and resumed jobs wrote the same bytes as an "
        "uninterrupted job"
    )


def benchmark_unknown_detection(data_directory: Path, output_path: Path) -> None:
    image_directories = [
        prepare_image_directory(data_directory, "fashion"),
        prepare_image_directory(data_directory, "mnist-test"),
        data_directory / "handwriting",
    ]
    model_path = prepare_model_directory(data_directory, "mnist") / "model.onnx"
    for image_directory in image_directories:
        unknown_fraction = measure_unknown_fraction(model_path, image_directory, output_path)
        print(f"{image_directory.name}: {unknown_fraction:.2%} unknown")


def benchmark_int8_agreement(data_directory: Path, output_path: Path) -> None:
    for image_set_name, model_name in AGREEMENT_CASES:
        model_directory = prepare_model_directory(data_directory, model_name)
        image_directory = prepare_image_directory(data_directory, image_set_name)
        agreement = measure_fp32_agreement(model_directory, image_directory, output_path)
        print(f"{model_name}: model.onnx agrees with fp32 on {agreement:.2%} of the test images")


BENCHMARKS = {
    "speed": benchmark_short_jobs,
    "long": benchmark_long_jobs,
    "one": benchmark_single_image,
    "size": benchmark_large_directories,
    "kills": check_resume_after_kill,
    "unknown": benchmark_unknown_detection,
    "agreement": benchmark_int8_agreement,
}


def main(data_directory: Path, selected_parts: list[str]) -> None:
    # This applies only to the lower bound. Timed commands get the original environment.
    disable_library_threads()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_directory:
        for part, run_benchmark in BENCHMARKS.items():
            if not selected_parts or part in selected_parts:
                run_benchmark(data_directory, Path(temp_directory, "scores.csv"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
