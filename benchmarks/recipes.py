"""Run each recipe through all five stages and the scorer, and print its accuracy and time.

Usage: python benchmarks/recipes.py DATA [ROW...]

DATA/mirror contains the MNIST and CIFAR-10 files. Each ROW is a key of `CASES`, and all of them
run by default. The results are in docs/benchmarks.md.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import ProjectClone, average_metric, describe_machine


class RecipeCase(NamedTuple):
    dataset_name: str
    seed_count: int = 1
    overrides: tuple[str, ...] = ()


# Each key is RECIPE or RECIPE:VARIANT.
CASES = {
    "digits": RecipeCase("mnist"),
    "digits-fast": RecipeCase("mnist", seed_count=5),
    "digits-best": RecipeCase("mnist", seed_count=3),
    "lenet5-bn": RecipeCase("mnist"),
    "conv3-fc64": RecipeCase("mnist"),
    "conv5-fc100": RecipeCase("mnist"),
    "conv5-fc1024": RecipeCase("mnist"),
    "mlp-16x16": RecipeCase("mnist"),
    "mlp-16x16:classes": RecipeCase("mnist", overrides=("train.head=classes",)),
    "cifar-fast": RecipeCase("cifar10"),
    "cifar-quick": RecipeCase("cifar10"),
}


def benchmark_recipe(project: ProjectClone, case_name: str) -> None:
    case = CASES[case_name]
    recipe, _, _ = case_name.partition(":")
    if case.dataset_name == "cifar10":
        source = project.write_cifar_descriptor()
    else:
        source = f"datasets/{case.dataset_name}.yaml"
    overrides = [f"data.source={source}", f"train.recipe={recipe}", *case.overrides]
    runs = [project.run_experiment(*overrides, f"seed={seed}") for seed in range(case.seed_count)]
    # Check that the scorer can run the exported model.
    project.run_command("python", "-m", "pipeline", "score", "data/starter-digits")
    accuracy_per_seed = ", ".join(f"{run['onnx_test_accuracy']:.2%}" for run in runs)
    print(
        f"{case_name}: "
        f"test {average_metric(runs, 'onnx_test_accuracy'):.3%} ({accuracy_per_seed}), "
        f"validation {average_metric(runs, 'val_accuracy'):.2%}, "
        f"{average_metric(runs, 'train_seconds'):.1f} s",
        flush=True,
    )


def main(data_directory: Path, selected_cases: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        project = ProjectClone(Path(temp_directory, "project"), data_directory)
        project.run_command("python", "-m", "pipeline", "starter")
        print(describe_machine(), flush=True)
        for case_name in selected_cases or CASES:
            benchmark_recipe(project, case_name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
