"""`promote` and `compare` after the classes have changed, with a real MLflow store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.experiments.comparison_report import format_run_comparison
from pipeline.experiments.promotion import promote_run
from pipeline.formats.predictions import load_predictions
from pipeline.tracking.registry import download_version_file, find_champion
from pipeline.tracking.store import open_store
from pipeline.utils.errors import PipelineError
from tests.compatibility.helpers import RELEASES, STORE_PATHS, extract_paths
from tests.tracking.helpers import create_predictions, log_exported_run, open_empty_store

pytestmark = pytest.mark.integration

# Each character is the class of one validation image.
LABELS = "abcd" * 20


@pytest.fixture
def store(tmp_path, monkeypatch):
    return open_empty_store(tmp_path, monkeypatch)


@pytest.fixture
def champion_run(store):
    run = log_run(store, LABELS, LABELS)
    promote(store, run)
    return run


def log_run(store, labels, predicted_labels):
    predictions = create_predictions(labels, predicted_labels)
    return log_exported_run(store, "run", sorted(set(labels)), predictions)


def promote(store, run, force=False):
    return promote_run(store, run, "shapes", margin=0.005, force=force)


def test_renamed_classes_are_rejected_unless_forced(store, champion_run):
    run = log_run(store, LABELS.upper(), "A" * len(LABELS))
    expected_lines = [
        "Removed or renamed classes: 'a', 'b', 'c', 'd'.",
        "'B' (recall 0.00%, 0 of 20 images)",
        "version 1 has 100.00% on 80, and this model has 25.00% on 80.",
    ]
    with pytest.raises(PipelineError, match="Not promoted") as error:
        promote(store, run)
    assert find_champion(store, "shapes").run_id == champion_run.info.run_id

    message = promote(store, run, force=True)
    for text in (str(error.value), message, find_champion(store, "shapes").tags["promoted"]):
        assert [line for line in expected_lines if line not in text] == []


def test_removed_classes_are_rejected(store, champion_run):
    predictions = create_predictions(LABELS, LABELS)
    remaining_predictions = {key: row for key, row in predictions.items() if row.label in "ab"}
    run = log_exported_run(store, "run", "ab", remaining_predictions)
    with pytest.raises(PipelineError, match="Removed or renamed classes: 'c', 'd'"):
        promote(store, run)


def test_removed_class_without_validation_images_is_rejected(store):
    promote(store, log_exported_run(store, "run", "abcde", create_predictions(LABELS, LABELS)))
    with pytest.raises(PipelineError, match="Removed or renamed classes: 'e'"):
        promote(store, log_run(store, LABELS, LABELS))


def test_new_class_is_reported_with_its_recall(store, champion_run):
    message = promote(store, log_run(store, LABELS + "eeee", LABELS + "eaaa"))
    assert "New classes: 'e' (recall 25.00%, 1 of 4 images)." in message
    assert "'e' (recall 25.00%" in find_champion(store, "shapes").tags["promoted"]


def test_forced_promotion_shows_and_stores_the_comparison(store, champion_run):
    message = promote(store, log_run(store, LABELS, "a" * len(LABELS)), force=True)
    for text in (message, find_champion(store, "shapes").tags["promoted"]):
        assert "Promoted with --force" in text
        assert "100.00% to 25.00%, with 0 fixed and 60 broken" in text


def test_concurrent_promotions_of_one_run_register_one_version(store):
    run = log_run(store, LABELS, LABELS)
    with ThreadPoolExecutor() as executor:
        messages = list(executor.map(lambda _: promote(store, run), range(2)))
    assert sum("already the champion" in message for message in messages) == 1
    assert len(store.client.search_model_versions()) == 1


@pytest.mark.parametrize("release", RELEASES)
def test_gate_knows_the_classes_of_a_champion_from_a_release(release, tmp_path, monkeypatch):
    extract_paths(release, tmp_path, *STORE_PATHS)
    monkeypatch.chdir(tmp_path)
    store = open_store()
    predictions_json = download_version_file(store, find_champion(store, "shapes"), "answers.json")
    predictions = {
        key: row._replace(label=row.label.replace("cross", "plus"))
        for key, row in load_predictions(predictions_json)["val"].items()
    }
    run = log_exported_run(store, "run", ["circle", "plus", "triangle"], predictions)
    with pytest.raises(PipelineError, match="Removed or renamed classes: 'cross'"):
        promote(store, run)


def test_compare_gives_no_credit_for_a_renamed_class(store):
    renamed_labels = LABELS.replace("a", "e")
    run_a = log_run(store, LABELS, LABELS)
    run_b = log_run(store, renamed_labels, renamed_labels)
    report = "\n".join(format_run_comparison(store, run_a, run_b, "val", 10))
    assert "Removed or renamed classes: 'a'." in report
    assert "60 validation images, from A to B: 100.00% to 100.00%, with 0 fixed" in report


def test_compare_names_no_winner_without_a_common_class(store):
    run_a = log_run(store, LABELS, LABELS)
    run_b = log_run(store, LABELS.upper(), "A" * len(LABELS))
    with pytest.raises(PipelineError, match="cannot be compared"):
        list(format_run_comparison(store, run_a, run_b, "val", 10))
