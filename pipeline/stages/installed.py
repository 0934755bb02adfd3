"""The installed stage: records which release of this package is installed.

Only projects created by `pipeline init` have it. Their other stages depend on its output in place
of the source files.
"""

from pipeline.project.installation import describe_installation
from pipeline.project.paths import ARTIFACTS_DIRECTORY, INSTALLED_FILE


def run_stage() -> None:
    ARTIFACTS_DIRECTORY.mkdir(exist_ok=True)
    INSTALLED_FILE.write_bytes(describe_installation())


if __name__ == "__main__":
    run_stage()
