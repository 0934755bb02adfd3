"""Shared benchmark code: subprocess timing and a temporary clone of the project."""

import gzip
import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
PEERS_DIRECTORY = REPOSITORY_ROOT / "benchmarks/peers"
SUBPROCESS_ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "ORT_DISABLE_TELEMETRY": "1",
    # The installed peers have cached bytecode, so the pipeline's source must have it too.
    "PYTHONDONTWRITEBYTECODE": "",
}
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.1

Metrics = dict[str, float]
Timer = Callable[[], float]  # Runs a workload once and returns its duration in seconds.


class CommandResult(NamedTuple):
    seconds: float
    stdout: str


class ResourceUsage(NamedTuple):
    seconds: float
    peak_megabytes: float


def time_command(
    *command: object, cwd: Path = REPOSITORY_ROOT, **environment: str
) -> CommandResult:
    """Run `command` and measure its wall time, including start-up. Exit if it fails."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [str(argument) for argument in command],
        cwd=cwd,
        env=SUBPROCESS_ENVIRONMENT | environment,
        capture_output=True,
    )
    if process.returncode != 0:
        sys.exit(
            f"The command {command} failed with exit status {process.returncode}:\n"
            f"{process.stdout.decode()}\n{process.stderr.decode()}"
        )
    return CommandResult(time.perf_counter() - start_time, process.stdout.decode())


def measure_resource_usage(*command: object, cwd: Path = REPOSITORY_ROOT) -> ResourceUsage:
    """Run `command` and measure its wall time and peak memory. Exit if it fails.

    Memory is the proportional set size, summed over the process and its descendants.
    """
    start_time = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(
        [str(argument) for argument in command],
        cwd=cwd,
        env=SUBPROCESS_ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        with suppress(psutil.Error):  # A process can exit while it is being sampled.
            process_tree = [process, *process.children(recursive=True)]
            total_bytes = sum(member.memory_full_info().pss for member in process_tree)
            peak_bytes = max(peak_bytes, total_bytes)
        time.sleep(MEMORY_SAMPLE_INTERVAL_SECONDS)
    if process.returncode != 0:
        sys.exit(f"The command {command} failed with exit status {process.returncode}.")
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e6)


def compare_timers(title: str, timers: dict[str, Timer], round_count: int = 3) -> None:
    """Print the median and the range of each timer's durations.

    The runs are interleaved, so that a temporary slowdown of the machine affects all timers.
    """
    durations_by_name: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(round_count):
        for name, run_timer in timers.items():
            durations_by_name[name].append(run_timer())
    for name, durations in durations_by_name.items():
        duration_range = f"{min(durations):.3f} to {max(durations):.3f}"
        print(f"{title}, {name}: {median(durations):.3f} s ({duration_range})", flush=True)


def describe_machine() -> str:
    """Return the CPU model and the number of usable cores."""
    cpu_info_path = Path("/proc/cpuinfo")
    if not cpu_info_path.exists():
        return f"{platform.processor()}, {os.cpu_count()} cores"
    match = re.search(r"model name\s*: (.*)", cpu_info_path.read_text())
    cpu_model = match[1] if match else platform.machine()
    return f"{cpu_model}, {len(os.sched_getaffinity(0))} cores"


def average_metric(runs: list[Metrics], key: str) -> float:
    return mean(run[key] for run in runs)


def extract_mnist(mirror_directory: Path, output_directory: Path) -> None:
    """Decompress the MNIST files into the layout that `torchvision.datasets.MNIST` reads."""
    raw_directory = output_directory / "MNIST/raw"
    raw_directory.mkdir(parents=True)
    for path in mirror_directory.glob("*-ubyte.gz"):
        (raw_directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))


class ProjectClone:
    """A clone of the last commit that fetches its datasets from `data_directory`/mirror."""

    def __init__(self, directory: Path, data_directory: Path) -> None:
        time_command("git", "clone", REPOSITORY_ROOT, directory)
        self.directory = directory
        self.mirror_directory = data_directory.resolve() / "mirror"
        self.cache_directory = Path(f"{directory}-cache")
        self.run_command("git", "config", "user.name", "benchmark")
        self.run_command("git", "config", "user.email", "benchmark@localhost")

    def run_command(self, *command: object) -> CommandResult:
        return time_command(
            *command,
            cwd=self.directory,
            PIPELINE_MIRROR=str(self.mirror_directory),
            PIPELINE_CACHE=str(self.cache_directory),
        )

    def set_params(self, *overrides: str) -> None:
        """Apply KEY=VALUE overrides to params.yaml.

        A key is matched by its last component, which is unique in that file.
        """
        text = self.read_file("params.yaml").decode()
        for override in overrides:
            key, value = override.split("=")
            last_component = key.split(".")[-1]
            text = re.sub(rf"(?m)^( *{last_component}:).*", rf"\1 {value}", text)
        (self.directory / "params.yaml").write_text(text)

    def run_experiment(self, *overrides: str) -> Metrics:
        """Run all five stages with KEY=VALUE overrides of the committed parameters.

        Return the run's metrics, with the wall time of `dvc exp run` as `command_seconds`.
        """
        self.run_command("git", "checkout", "params.yaml")
        options = []
        for override in overrides:
            options += ["-S", override]
        result = self.run_command("dvc", "exp", "run", "--force", *options)
        return self.read_metrics() | {"command_seconds": result.seconds}

    def read_metrics(self) -> Metrics:
        evaluation_metrics = self.read_json("artifacts/evaluation/metrics.json")
        return evaluation_metrics | self.read_json("artifacts/export.json")

    def read_training_record(self) -> dict[str, Any]:
        return self.read_json("artifacts/trained/training.json")

    def read_json(self, relative_path: str) -> Any:
        return json.loads(self.read_file(relative_path))

    def read_file(self, relative_path: str) -> bytes:
        return (self.directory / relative_path).read_bytes()

    def write_cifar_descriptor(self) -> str:
        """Write a descriptor for the mirror's CIFAR-10 archive and return its relative path.

        The archive may store the images in a different order, and so have a different hash.
        """
        archive_path = self.mirror_directory / "cifar-10-binary.tar.gz"
        digest = hashlib.sha256(archive_path.read_bytes()).hexdigest()
        official_descriptor = self.read_file("datasets/cifar10.yaml").decode()
        descriptor = re.sub("[0-9a-f]{64}", digest, official_descriptor)
        relative_path = "datasets/cifar10-copy.yaml"
        (self.directory / relative_path).write_text(descriptor)
        return relative_path
