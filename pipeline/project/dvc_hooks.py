"""Hooks that run inside the `dvc` command, installed on import.

DVC has no plugin interface and `dvc exp apply` triggers no Git hook, so scripts/dvc_hooks.pth
imports this module when Python starts as `dvc`. The hooks act only in this package's projects, and
the pipeline also runs without them.
"""

from contextlib import chdir
from pathlib import Path
from typing import Any

from dvc.cli.command import CmdBase
from dvc.exceptions import DvcException
from dvc.stage import Stage

import pipeline.experiments.dvc_patches  # noqa: F401
from pipeline.project.paths import INSTALLED_FILE
from pipeline.project.symlinks import check_no_directory_symlinks
from pipeline.utils.errors import PipelineError
from pipeline.utils.log import configure_logging

FETCH_COMMAND = "python -m pipeline.stages fetch"
INSTALLED_COMMAND = "python -m pipeline.stages.installed"
DELETING_COMMAND_CLASSES = ("CmdCheckout", "CmdDataPull", "CmdExperimentsApply")

_run_command = CmdBase.do_run
_reproduce_stage = Stage.reproduce
_get_stage_status = Stage.status


def run_command_with_backup(command: Any) -> Any:
    """Back up data/ before a command that can delete from it, and report what it deleted."""
    root = Path(command.repo.root_dir)
    if not _is_project(root):
        return _run_command(command)
    _check_params_size(root / "params.yaml")
    if type(command).__name__ not in DELETING_COMMAND_CLASSES:
        return _run_command(command)
    from pipeline.project.data_backup import try_back_up_data

    configure_logging()
    with chdir(root):
        # A reported archive could vanish, if the command puts its files back.
        try_back_up_data(quiet=True)
    try:
        return _run_command(command)
    finally:
        with chdir(root):
            try_back_up_data()


def reproduce_stage_with_symlink_check(stage: Any, *args: Any, **options: Any) -> Any:
    """Check the source even if DVC would skip fetch: adding a link does not change its hash."""
    if stage.cmd == FETCH_COMMAND:
        project_root = Path((options.get("run_env") or {}).get("DVC_ROOT", stage.wdir))
        try:
            for dependency in stage.deps:
                check_no_directory_symlinks(dependency.def_path, project_root)
        except PipelineError as error:
            raise DvcException(str(error)) from None
    return _reproduce_stage(stage, *args, **options)


def get_stage_status(stage: Any, *args: Any, **options: Any) -> Any:
    """Report the `installed` stage, which is `always_changed`, only if its output is outdated."""
    status = _get_stage_status(stage, *args, **options)
    if stage.cmd == INSTALLED_COMMAND and status == {stage.addressing: ["always changed"]}:
        from pipeline.project.installation import describe_installation

        if Path(stage.wdir, INSTALLED_FILE).read_bytes() == describe_installation():
            return {}
    return status


def _check_params_size(path: Path) -> None:
    """Apply the YAML limits before DVC expands the file's aliases, which it does without limit."""
    if path.is_file() and b"&" in path.read_bytes():  # An alias needs an anchor.
        from pipeline.config.validation import read_yaml

        try:
            read_yaml(path)
        except PipelineError as error:
            raise DvcException(str(error)) from None


def _is_project(root: Path) -> bool:
    dvc_yaml = root / "dvc.yaml"
    return dvc_yaml.is_file() and FETCH_COMMAND.encode() in dvc_yaml.read_bytes()


CmdBase.do_run = run_command_with_backup
Stage.reproduce = reproduce_stage_with_symlink_check
Stage.status = get_stage_status
