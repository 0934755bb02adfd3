"""Benchmark the photo recipes on two image directories.

Usage: python benchmarks/custom_images.py DATA [PART...]

DATA/photos contains food/, which has train/ and test/ subdirectories, and waste/.

The parts run in the order given, and all of them run by default:
    time      run time and accuracy, compared with fine-tuning a resnet18
    accuracy  mean accuracy over 5 split seeds; `accuracy:RECIPE` selects a different recipe
    swaps     recall of the label error ranking, after 5% of the training labels are swapped
"""

import csv
import random
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

from harness import (
    PEERS_DIRECTORY,
    Metrics,
    ProjectClone,
    average_metric,
    describe_machine,
    time_command,
)
from scoring_metrics import measure_fp32_agreement, measure_unknown_fraction

DATASET_NAMES = ("food", "waste")
DEFAULT_PARTS = ("time", "accuracy", "swaps")
SEED_COUNT = 5
SWAPPED_LABEL_FRACTION = 0.05
SWAPPED_FILE_PREFIX = "swapped-"


def train_on_directory(project: ProjectClone, image_directory: Path, *overrides: str) -> Metrics:
    return project.run_experiment(f"data.source={image_directory}", *overrides)


def link_last_splits(project: ProjectClone, output_directory: Path) -> None:
    """Link the last run's images into train/ and test/. Validation images go into train/."""
    for split_name, subdirectory in (("train", "train"), ("val", "train"), ("test", "test")):
        for path in map(Path, project.read_json(f"artifacts/packed/{split_name}-paths.json")):
            link_path = output_directory / subdirectory / path.parent.name / path.name
            link_path.parent.mkdir(parents=True, exist_ok=True)
            link_path.symlink_to(path)


def compare_with_fine_tuning(
    project: ProjectClone, photos_directory: Path, temp_directory: Path
) -> None:
    seed = 0
    for dataset_name in DATASET_NAMES:
        metrics = train_on_directory(project, photos_directory / dataset_name)
        peer_directory = temp_directory / dataset_name
        link_last_splits(project, peer_directory)
        peer = time_command(sys.executable, PEERS_DIRECTORY / "fine_tune.py", peer_directory, seed)
        peer_accuracy = float(peer.stdout)
        time_ratio = metrics["command_seconds"] / peer.seconds
        print(f"{dataset_name}: {metrics}")
        print(
            f"  peer: {peer_accuracy:.2%} in {peer.seconds:.0f} s; "
            f"pipeline/peer time ratio {time_ratio:.2f}"
        )


def print_int8_agreement(project: ProjectClone, output_path: Path) -> None:
    """Print the agreement with fp32 on the test split, if the last run exported an int8 model."""
    if project.read_file("artifacts/model.onnx") == project.read_file("artifacts/model.fp32.onnx"):
        return
    test_paths = project.read_json("artifacts/packed/test-paths.json")
    list_path = project.directory / "tests.txt"
    list_path.write_text("\n".join(test_paths))
    agreement = measure_fp32_agreement(
        project.directory / "artifacts", f"--list={list_path}", output_path
    )
    print(f"  int8 agrees with fp32 on {agreement:.2%} of {len(test_paths)} test images")


def benchmark_accuracy(project: ProjectClone, photos_directory: Path, recipe: str) -> None:
    model_path = project.directory / "artifacts/model.onnx"
    output_path = project.directory / "scores.csv"
    for dataset_name in DATASET_NAMES:
        runs = []
        for seed in range(SEED_COUNT):
            overrides = [f"data.split_seed={seed}", f"train.recipe={recipe}"]
            metrics = train_on_directory(project, photos_directory / dataset_name, *overrides)
            print_int8_agreement(project, output_path)
            if dataset_name == "food" and recipe == "auto":
                # For this model, food/test is in distribution and waste is out of distribution.
                for subdirectory in ("food/test", "waste"):
                    metrics[f"{subdirectory} unknown"] = measure_unknown_fraction(
                        model_path, photos_directory / subdirectory, output_path
                    )
            runs.append(metrics)
        print(dataset_name, recipe, *(f"{run['onnx_test_accuracy']:.2%}" for run in runs))
        print("  means:", {key: round(average_metric(runs, key), 4) for key in runs[0]})


def swap_training_labels(image_directory: Path, seed: int) -> None:
    """Move a random sample of the training images into the directories of other classes."""
    rng = random.Random(seed)
    paths = sorted(image_directory.glob("train/*/*"))
    class_directories = sorted(image_directory.glob("train/*"))
    for path in rng.sample(paths, round(SWAPPED_LABEL_FRACTION * len(paths))):
        other_directories = [other for other in class_directories if other != path.parent]
        path.rename(rng.choice(other_directories) / f"{SWAPPED_FILE_PREFIX}{path.name}")


def benchmark_label_error_ranking(
    project: ProjectClone, photos_directory: Path, temp_directory: Path
) -> None:
    recalls = []
    for seed in range(SEED_COUNT):
        image_directory = temp_directory / f"swaps{seed}"
        shutil.copytree(photos_directory / "food", image_directory)
        swap_training_labels(image_directory, seed)
        train_on_directory(project, image_directory)
        ranking_csv = project.read_file("artifacts/evaluation/suspect_labels.csv").decode()
        rows = csv.DictReader(ranking_csv.splitlines())
        is_swapped = [SWAPPED_FILE_PREFIX in row["path"] for row in rows]
        top_decile_size = len(is_swapped) // 10
        recalls.append(sum(is_swapped[:top_decile_size]) / sum(is_swapped))
    print(f"swapped labels in the top 10% of the ranking: {mean(recalls):.1%}", recalls)


def main(data_directory: Path, selected_parts: list[str]) -> None:
    print(describe_machine())
    photos_directory = data_directory / "photos"
    benchmarks = {"time": compare_with_fine_tuning, "swaps": benchmark_label_error_ranking}
    with tempfile.TemporaryDirectory() as temp_directory:
        project = ProjectClone(Path(temp_directory, "project"), data_directory)
        for part in selected_parts or DEFAULT_PARTS:
            if part.startswith("accuracy"):
                _, _, recipe = part.partition(":")
                benchmark_accuracy(project, photos_directory, recipe or "auto")
            else:
                run_benchmark = benchmarks[part]
                run_benchmark(project, photos_directory, Path(temp_directory))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
