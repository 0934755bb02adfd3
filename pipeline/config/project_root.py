"""The project's root directory. A temporary or queued DVC experiment runs outside of it."""

import os
from pathlib import Path


def get_project_root() -> Path:
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()


def get_state_directory(name: str) -> Path:
    """Create and return .pipeline/`name`, for state that must persist between stage runs.

    Such state cannot be a stage output, which DVC would delete or revert.
    """
    directory = get_project_root() / ".pipeline" / name
    directory.mkdir(parents=True, exist_ok=True)
    gitignore_path = directory.parent / ".gitignore"
    if not gitignore_path.exists():
        gitignore_path.write_text("*\n")
    return directory
