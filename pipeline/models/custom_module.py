"""Imports and instantiates a user-defined torch module from its import path."""

import inspect
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.config.layer_specs import CustomModuleSpec

NETWORKS_PACKAGE = "networks"  # dvc.yaml declares this directory as a dependency
LIGHTNING_PACKAGES = ("pytorch_lightning", "lightning")


class ToContiguous(nn.Module):
    """Converts from channels-last memory format, on which a custom module's `view` would fail."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.clone(memory_format=torch.contiguous_format)


def build_custom_module(spec: CustomModuleSpec, inferred_arguments: dict[str, int]) -> nn.Module:
    """Call the constructor with `spec.arguments` and the `inferred_arguments` that it declares."""
    project_root = Path.cwd().resolve()
    if str(project_root) not in sys.path:  # `python -m` adds it, but the console script does not
        sys.path.insert(0, str(project_root))
    module_name, _, constructor_name = spec.path.replace(":", ".").rpartition(".")
    previously_imported = set(sys.modules)
    constructor = getattr(import_module(module_name), constructor_name)
    newly_imported = sys.modules.keys() - previously_imported
    for imported_name in sorted(newly_imported | {module_name}):
        _check_tracked_by_dvc(imported_name, project_root)

    parameter_names = set(inspect.signature(constructor).parameters)
    if module_name.startswith("torchvision.models"):  # its builders take this through **kwargs
        parameter_names.add("num_classes")
    arguments = {
        name: value for name, value in inferred_arguments.items() if name in parameter_names
    }
    module = constructor(**(arguments | spec.arguments))
    if not isinstance(module, nn.Module):
        raise TypeError(f"{spec.path} returns a {type(module).__name__}, not a torch.nn.Module")
    if hook_names := _find_overridden_lightning_hooks(module):
        raise TypeError(
            f"{spec.path} is a LightningModule, but only its forward method would be used, not "
            f"{', '.join(hook_names)}. Derive it from torch.nn.Module, and set the optimizer and "
            "the schedule in the recipe's `training` section."
        )
    return nn.Sequential(ToContiguous(), module)


def _find_overridden_lightning_hooks(module: nn.Module) -> list[str]:
    """Return the Lightning methods that `module` overrides, without importing Lightning."""
    lightning_names: set[str] = set()
    custom_names: set[str] = set()
    for base in type(module).__mro__:
        is_lightning = base.__module__.partition(".")[0] in LIGHTNING_PACKAGES
        names = lightning_names if is_lightning else custom_names
        names.update(name for name, value in vars(base).items() if inspect.isfunction(value))
    return sorted((lightning_names & custom_names) - set(dir(nn.Module)))


def _check_tracked_by_dvc(module_name: str, project_root: Path) -> None:
    """Reject project code that is not a DVC dependency: editing it would leave a stale model."""
    top_level_name = module_name.partition(".")[0]
    source_file = project_root / f"{top_level_name}.py"
    package_directory = project_root / top_level_name
    is_project_code = source_file.is_file() or any(package_directory.glob("**/*.py"))
    if is_project_code and top_level_name not in (NETWORKS_PACKAGE, "pipeline"):
        raise ValueError(
            f"DVC does not track {module_name}, so editing it would not trigger retraining. "
            f"Move it into {NETWORKS_PACKAGE}/ and import it as {NETWORKS_PACKAGE}.{module_name}"
        )
