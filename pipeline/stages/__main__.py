"""`python -m pipeline.stages NAME`, the command with which dvc.yaml runs a stage.

It is separate from the CLI, so that editing a CLI command reruns no stage. With -m, the code in the
working directory takes precedence over an installed copy, so an experiment runs the code that it
records.
"""

import sys
from importlib import import_module
from pathlib import Path

from pipeline.config.project_root import get_project_root
from pipeline.utils.cpu import disable_library_threads, limit_thread_spinning
from pipeline.utils.log import configure_logging
from pipeline.utils.process import handle_exit, optimize_imports

STAGE_NAMES = ("fetch", "preprocess", "train", "evaluate", "export")
STAGES_WITH_WORKER_POOL = ("fetch", "preprocess")
STAGES_WITH_UPLOAD_PROCESS = ("evaluate", "export")


def main() -> None:
    stage_name = _parse_stage_name()
    _configure_threads(stage_name)
    try:
        with optimize_imports():
            params = import_module("pipeline.config.params").load_params()
            if stage_name in STAGES_WITH_UPLOAD_PROCESS:
                import_module("pipeline.tracking.upload_process").start_upload_process()
            stage_module = import_module(f"pipeline.stages.{stage_name}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: The package {error.name} is not installed for {sys.executable}. "
            "Activate the project's .venv, or run `pip install -e .`"
        )
    stage_module.run_stage(params)


def _parse_stage_name() -> str:
    if len(sys.argv) != 2 or sys.argv[1] not in STAGE_NAMES:
        sys.exit(f"Usage: python -m pipeline.stages {'|'.join(STAGE_NAMES)}")
    return sys.argv[1]


def _configure_threads(stage_name: str) -> None:
    """Set the thread variables, which NumPy and torch read when they are imported."""
    if stage_name in STAGES_WITH_WORKER_POOL:
        disable_library_threads()
    else:
        # A DVC experiment in a temporary directory may run concurrently with others.
        limit_thread_spinning(expects_load=get_project_root() != Path.cwd().resolve())


if __name__ == "__main__":
    configure_logging()
    with handle_exit():
        main()
