"""The name of a checkpoint directory."""

from pipeline.formats.training_record import TrainingRecord
from pipeline.project.checkpoint_directory import compute_directory_name


def test_directory_name_matches_the_released_hash():
    record = TrainingRecord(
        id="id",
        name="name",
        started=0.0,
        params={"seed": "0", "data.name": "digits"},
        provenance={
            "data_fingerprint": "d",
            "code_fingerprint": "c",
            "torch_version": "2.11",
            "git_commit": "g",
        },
        recipe={"network": ["relu"]},
    )
    assert compute_directory_name(record) == "7bfd0d4d114f1ef759593f17"
