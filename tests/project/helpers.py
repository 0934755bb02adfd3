"""Small directory trees, and ways to start DVC with and without this package's hooks."""

import shutil

from tests.support import ROOT

# Like a `dvc` from another environment, this command does not load scripts/dvc_hooks.pth.
DVC_WITHOUT_HOOKS = "python -c 'import sys, dvc.cli; sys.exit(dvc.cli.main())'"


def write_files(directory, contents):
    for path, content in contents.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
    return directory


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def create_hook_environment(directory):
    """Return variables that make Python process the .pth file, even if it is not installed."""
    directory.mkdir()
    shutil.copy(ROOT / "scripts/dvc_hooks.pth", directory)
    script = f"import site\nsite.addsitedir({str(directory)!r})\n"
    (directory / "sitecustomize.py").write_text(script)
    return {"PYTHONPATH": str(directory)}
