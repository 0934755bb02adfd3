"""Generate data/starter-digits, the sample images whose hash is in the committed data.dvc."""

import logging

from pipeline.config.params import DATA_DIRECTORY, DESCRIPTORS_DIRECTORY
from pipeline.data.starter_digits import STARTER_DVC_HASH, write_starter_digits
from pipeline.project.data_versions import read_data_version, record_data
from pipeline.project.paths import DATA_DVC_FILE
from pipeline.utils.files import write_atomically

logger = logging.getLogger(__name__)

STARTER_DIGITS_DIRECTORY = DATA_DIRECTORY / "starter-digits"


def set_up_starter_digits() -> None:
    """Write the starter digits, unless data/ exists or data.dvc tracks different data."""
    if DATA_DIRECTORY.exists() or DATA_DIRECTORY.is_symlink():
        logger.info(f"Skipped the starter digits, because {DATA_DIRECTORY}/ already exists.")
        return
    if read_data_version() != STARTER_DVC_HASH:
        logger.info(
            f"{DATA_DVC_FILE} does not track the starter digits. To restore your images, run "
            "`pipeline restore`, after `dvc fetch` if they are in a DVC remote."
        )
        return

    descriptor_file = DESCRIPTORS_DIRECTORY / "mnist-5k.yaml"
    with write_atomically(DATA_DIRECTORY) as temp_directory:
        write_starter_digits(descriptor_file, temp_directory / STARTER_DIGITS_DIRECTORY.name)
    record_data()
    logger.info(f"Wrote the starter digits to {STARTER_DIGITS_DIRECTORY}.")
