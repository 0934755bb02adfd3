"""Compare the pipeline's training time on a CPU with that of the speedrun scripts.

Usage: python benchmarks/speedruns.py DATA AIRBENCH [PART...]

DATA/mirror contains the MNIST and CIFAR-10 files. AIRBENCH is the path of airbench94_muon.py in
a clone of KellerJordan/cifar10-airbench.

Both parts run by default:
    mnist  `digits-fast`, compared with a bare PyTorch loop and with the MNIST speedrun recipe
    cifar  `cifar-fast` and `cifar-94`, compared with airbench94; over an hour on 2 cores
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import (
    PEERS_DIRECTORY,
    Metrics,
    ProjectClone,
    average_metric,
    describe_machine,
    extract_mnist,
)

SEED_COUNTS = {"digits-fast": 5, "cifar-fast": 3, "cifar-94": 1}
AIRBENCH_RUN_COUNT = 1
PACKED_DIRECTORY = "artifacts/packed"


def run_peer(project: ProjectClone, script_name: str, *arguments: object) -> Any:
    """Run a script in benchmarks/peers and return the JSON value that it prints."""
    result = project.run_command("python", PEERS_DIRECTORY / script_name, *arguments)
    return json.loads(result.stdout)


def run_pipeline(project: ProjectClone, recipe: str, seed: int, *overrides: str) -> Metrics:
    """Run the stages up to evaluate, and return the metrics.

    The added key `seconds` is the training time plus the test time. The entire evaluate stage,
    including its imports and its report, counts as test time.
    """
    project.set_params(f"train.recipe={recipe}", f"seed={seed}", *overrides)
    project.run_command("dvc", "repro", "train")
    test_seconds = project.run_command("python", "-m", "pipeline.stages", "evaluate").seconds
    metrics = project.read_json("artifacts/evaluation/metrics.json")
    print(f"  {recipe}, seed {seed}: {metrics}, evaluate {test_seconds:.1f} s")
    return metrics | {"seconds": metrics["train_seconds"] + test_seconds}


def run_bare_loop(project: ProjectClone, recipe: str, seed: int) -> Metrics:
    """Repeat the last training run in a bare loop. Equal weights show that it did equal work."""
    result = run_peer(project, "bare_loop.py", PACKED_DIRECTORY, f"recipes/{recipe}.yaml", seed)
    expected_fingerprint = project.read_training_record()["provenance"]["weights_fingerprint"]
    if result["weights_fingerprint"] != expected_fingerprint:
        sys.exit(
            f"The bare loop's weights fingerprint is {result['weights_fingerprint']}, but the "
            f"pipeline's is {expected_fingerprint}. Update bare_loop.py to match the training step."
        )
    return {"train_seconds": result["train_seconds"]}


def benchmark_mnist(project: ProjectClone) -> None:
    recipe = "digits-fast"
    mnist_directory = project.directory.with_name("peer")
    extract_mnist(project.mirror_directory, mnist_directory)
    runs_by_name: dict[str, list[Metrics]] = {"pipeline": [], "bare loop": [], "speedrun": []}
    # The runs are interleaved, so that drift in the machine's speed affects all three equally.
    for seed in range(SEED_COUNTS[recipe]):
        metrics = run_pipeline(project, recipe, seed, "data.source=datasets/mnist.yaml")
        runs_by_name["pipeline"].append(metrics)
        # The bare loop produces the same weights, so it has the pipeline's accuracy.
        runs_by_name["bare loop"].append(metrics | run_bare_loop(project, recipe, seed))
        runs_by_name["speedrun"].append(run_peer(project, "speedrun.py", mnist_directory, seed))

    pipeline_seconds = average_metric(runs_by_name["pipeline"], "train_seconds")
    for name, runs in runs_by_name.items():
        seconds = average_metric(runs, "train_seconds")
        accuracy = average_metric(runs, "test_accuracy")
        print(
            f"MNIST, {name}: {accuracy:.2%}, {seconds:.2f} s; "
            f"pipeline/{name} time ratio {pipeline_seconds / seconds:.3f}"
        )


def benchmark_cifar(project: ProjectClone, airbench_path: Path) -> None:
    source_override = f"data.source={project.write_cifar_descriptor()}"
    overrides_by_recipe = {
        "cifar-fast": [source_override],
        # Under airbench's rules, all 50,000 images are used for training.
        "cifar-94": [source_override, "data.val_fraction=0"],
    }
    runs_by_recipe = {}
    for recipe, overrides in overrides_by_recipe.items():
        runs_by_recipe[recipe] = [
            run_pipeline(project, recipe, seed, *overrides) for seed in range(SEED_COUNTS[recipe])
        ]
    (airbench_metrics,) = run_peer(
        project, "airbench.py", airbench_path, PACKED_DIRECTORY, AIRBENCH_RUN_COUNT
    )

    print(f"airbench94: {airbench_metrics}")
    for recipe, runs in runs_by_recipe.items():
        accuracy = average_metric(runs, "test_accuracy")
        seconds = average_metric(runs, "seconds")
        print(
            f"{recipe}: {accuracy:.2%}, {seconds:.0f} s; "
            f"pipeline/airbench94 time ratio {seconds / airbench_metrics['seconds']:.3f}"
        )


def main(data_directory: Path, airbench_path: Path, selected_parts: list[str]) -> None:
    print(describe_machine())
    benchmarks = {
        "mnist": benchmark_mnist,
        "cifar": lambda project: benchmark_cifar(project, airbench_path),
    }
    for part, run_benchmark in benchmarks.items():
        if not selected_parts or part in selected_parts:
            with tempfile.TemporaryDirectory() as temp_directory:
                run_benchmark(ProjectClone(Path(temp_directory, "project"), data_directory))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3:])
