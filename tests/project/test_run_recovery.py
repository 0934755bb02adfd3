"""Creating the MLflow run of a model that `dvc pull` restored."""

import pytest

from pipeline.project.run_recovery import open_synchronized_store
from tests.compatibility.helpers import RELEASES, STORE_PATHS, extract_paths, read_runs
from tests.tracking.helpers import open_empty_store


@pytest.mark.integration
@pytest.mark.parametrize("release", RELEASES)
def test_recovered_run_has_the_original_validation_fingerprint(release, tmp_path, monkeypatch):
    extract_paths(release, tmp_path / "origin", *STORE_PATHS)
    extract_paths(release, tmp_path / "clone", "artifacts")
    open_empty_store(tmp_path / "clone", monkeypatch)

    open_synchronized_store()

    (recovered_run,) = read_runs(tmp_path / "clone")
    original_run = read_runs(tmp_path / "origin")[-1]
    for tag in ("training_id", "validation_fingerprint"):
        assert recovered_run.tags[tag] == original_run.tags[tag]
