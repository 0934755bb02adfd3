"""Create a project for `pipeline init`, using this repository's configuration as the template."""

import logging
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pipeline.config.params import DataParams, TrainParams
from pipeline.data.starter_digits import STARTER_DVC_HASH
from pipeline.project.paths import DATA_DVC_FILE, INSTALLED_FILE, PACKAGE_DIRECTORY
from pipeline.utils.errors import PipelineError

logger = logging.getLogger(__name__)

# The `force-include` table in pyproject.toml must put the same files into the wheel.
TEMPLATE_PATTERNS = (
    "dvc.yaml",
    "params.yaml",
    ".dvcignore",
    ".gitattributes",
    ".dvc/config",
    ".dvc/.gitignore",
    "datasets/*.yaml",
    "recipes/*.yaml",
    "networks/*.py",
)
INITIAL_COMMIT_MESSAGE = "Start an image pipeline"
# A DVC stage cannot depend on an installed package. This stage always runs and writes the package's
# fingerprint to a file, on which the other stages depend.
INSTALLED_STAGE_YAML = f"""stages:
  installed:
    desc: Record the installed package version, so that an upgrade reruns the other stages.
    cmd: python -m pipeline.stages.installed
    always_changed: true
    outs:
      - {INSTALLED_FILE.as_posix()}

"""


def create_project(directory: Path) -> None:
    """Set up a Git repository with the template and starter data, overwriting no existing file."""
    directory.mkdir(parents=True, exist_ok=True)
    was_empty = not any(directory.iterdir())
    _initialize_git_repository(directory)
    _write_template_files(directory)
    _add_ignore_rules(directory)
    _add_starter_data(directory)
    # DVC experiments need a commit, but the user decides whether to commit pre-existing files.
    if was_empty:
        _run_command(directory, "git", "add", "--all", check=True)
        _run_command(directory, "git", "commit", "--message", INITIAL_COMMIT_MESSAGE)

    logger.info(f"Created the project. To train a model, run:\n  cd {shlex.quote(str(directory))}")
    if not was_empty or not _run_command(directory, "git", "rev-parse", "--verify", "HEAD"):
        logger.info(f'  git add . && git commit -m "{INITIAL_COMMIT_MESSAGE}"')
    logger.info("  dvc repro")


def _initialize_git_repository(directory: Path) -> None:
    repository_root = _run_command(directory, "git", "rev-parse", "--show-toplevel").strip()
    if repository_root != directory.resolve().as_posix():
        _run_command(directory, "git", "init", check=True)


def _write_template_files(directory: Path) -> None:
    for relative_path, content in _render_template_files():
        destination = directory / relative_path
        if destination.exists() or destination.is_symlink():
            logger.info(f"Skipped {relative_path}, which already exists.")
            continue
        destination.parent.mkdir(exist_ok=True)
        destination.write_bytes(content)


def _add_ignore_rules(directory: Path) -> None:
    """Keep images out of Git without modifying an existing .gitignore."""
    rules = (_get_template_directory() / ".gitignore").read_text()
    gitignore_file = directory / ".gitignore"
    if not gitignore_file.exists():
        gitignore_file.write_text(rules)
        return
    if rules in gitignore_file.read_text(errors="replace"):
        return

    exclude_path = _run_command(directory, "git", "rev-parse", "--git-path", "info/exclude").strip()
    exclude_file = directory / exclude_path
    exclude_file.parent.mkdir(exist_ok=True)
    if not exclude_file.exists() or rules not in exclude_file.read_text(errors="replace"):
        with exclude_file.open("a") as file:
            file.write(f"\n{rules}")
    logger.info(
        "Skipped .gitignore, which already exists. The rules that keep images out of Git are in "
        ".git/info/exclude."
    )


def _add_starter_data(directory: Path) -> None:
    dvc_file = directory / DATA_DVC_FILE
    if (directory / "data").exists() or dvc_file.exists():
        return
    dvc_file.write_text(f"outs:\n- md5: {STARTER_DVC_HASH}\n  hash: md5\n  path: data\n")
    _run_command(directory, sys.executable, "-m", "pipeline", "starter", check=True)


def _get_template_directory() -> Path:
    """Return the repository root in a checkout, or `pipeline_template` in an installed wheel."""
    if (PACKAGE_DIRECTORY.parent / "dvc.yaml").exists():
        return PACKAGE_DIRECTORY.parent
    return PACKAGE_DIRECTORY.with_name("pipeline_template")


def _render_template_files() -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and the content of each file of a new project."""
    template_directory = _get_template_directory()
    for pattern in TEMPLATE_PATTERNS:
        for path in sorted(template_directory.glob(pattern)):
            content = path.read_bytes()
            if pattern == "dvc.yaml":
                content = _replace_code_dependencies(content.decode()).encode()
            elif pattern == "params.yaml":
                content = _reset_params_to_defaults(content.decode()).encode()
            yield path.relative_to(template_directory).as_posix(), content


def _reset_params_to_defaults(params_yaml: str) -> str:
    """Reset every value and keep the comments. A checkout's file holds its last experiment."""
    fields = DataParams.model_fields | TrainParams.model_fields
    defaults = {key: field.default for key, field in fields.items()}
    defaults |= {"seed": 0, "source": "datasets/mnist-5k.yaml"}
    for key, value in defaults.items():
        yaml_value = "null" if value is None else value
        line_pattern = rf"(?m)^(?P<key> *{key}:).*?(?P<comment> +# .*)?$"
        params_yaml = re.sub(line_pattern, rf"\g<key> {yaml_value}\g<comment>", params_yaml)
    return params_yaml


def _replace_code_dependencies(dvc_yaml: str) -> str:
    """Make each stage depend on the `installed` stage's output instead of `pipeline/` files."""
    dependency_block_pattern = r"(?P<prefix> +- )pipeline/.*\n(?: +- pipeline/.*\n)*"
    replacement = rf"\g<prefix>{INSTALLED_FILE.as_posix()}\n"
    dvc_yaml = re.sub(dependency_block_pattern, replacement, dvc_yaml)
    _, _, stage_definitions = dvc_yaml.partition("stages:\n")
    return INSTALLED_STAGE_YAML + stage_definitions


def _run_command(directory: Path, *command: str, check: bool = False) -> str:
    """Return the command's stdout. If it fails, raise if `check` is true, or else return ""."""
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    if result.returncode == 0:
        return result.stdout
    if check:
        raise PipelineError(f"`{' '.join(command[-2:])}` failed: {result.stderr.strip()}")
    return ""
