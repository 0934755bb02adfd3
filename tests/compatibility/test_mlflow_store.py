"""An MLflow store and an outbox entry that a release wrote, opened in another directory."""

import json
import sys
from pathlib import Path

import pytest

from .helpers import (
    INT8_TOLERANCE,
    STORE_PATHS,
    assert_rows_match,
    extract_project,
    parse_score_csv,
    query_store,
    read_json,
    read_runs,
    read_stored_scores,
    run_command,
    run_pipeline,
)

pytestmark = pytest.mark.integration

PREDICT_SCRIPT = """
import json
import sys
from pathlib import Path

import mlflow.pyfunc
import pi_heif

# The stored model lists pillow-heif in its own requirements. pi-heif has the same decoder API.
sys.modules["pillow_heif"] = pi_heif

model = mlflow.pyfunc.load_model("models:/shapes@champion")
predictions = model.predict({"image": [Path(path).read_bytes() for path in sys.argv[1:]]})
result = {
    "rows": json.loads(predictions.to_json(orient="records")),
    "scorer_file": sys.modules["pipeline.scoring.scorer"].__file__,
}
Path("predictions.json").write_text(json.dumps(result))
"""


@pytest.fixture(scope="module")
def moved_project(release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("moved-project")
    extract_project(release, directory, *STORE_PATHS)
    return directory


@pytest.fixture(scope="module")
def leaderboard(moved_project):
    return run_pipeline(moved_project, "runs")


def select_columns(rows, columns):
    return [{column: row[column] for column in columns} for row in rows]


def test_runs_lists_the_stored_runs_and_marks_the_champion(leaderboard, stored_project):
    previous, champion = read_runs(stored_project)
    for run in (previous, champion):
        (line,) = [line for line in leaderboard.splitlines() if run.id[:7] in line]
        assert run.name in line
        assert f"{run.metrics['val_accuracy']:.2%}" in line
        assert ("champion" in line) == (run is champion)


def test_compare_lists_the_changed_predictions_of_stored_runs(moved_project):
    previous, champion = read_runs(moved_project)
    output = run_pipeline(moved_project, "compare", previous.name, champion.id[:8])
    before = json.loads(previous.artifacts["answers.json"])["val"]
    after = json.loads(champion.artifacts["answers.json"])["val"]
    changed_paths = {before[key][0] for key in before if before[key] != after[key]}
    assert changed_paths
    assert {path for path, *_ in before.values() if path in output} == changed_paths
    assert f"{previous.metrics['val_accuracy']:.2%}" in output


def test_champion_uri_produces_the_stored_score_rows(release, moved_project):
    options = ("--model", "models:/shapes@champion", "--top", "3", "--probabilities")
    rows = parse_score_csv(run_pipeline(moved_project, "score", "images", *options))
    assert_rows_match(rows, read_stored_scores(release, "int8"), INT8_TOLERANCE)


def test_run_uri_produces_the_stored_score_rows(release, moved_project):
    output = run_pipeline(moved_project, "score", "images", "--model", "runs:/first/model.onnx")
    expected_rows = read_stored_scores(release, "previous-champion")
    assert_rows_match(parse_score_csv(output), expected_rows, INT8_TOLERANCE)


def test_rollback_restores_the_previous_champion_and_promote_reverts_it(release, tmp_path):
    extract_project(release, tmp_path, *STORE_PATHS)
    alias_query = "SELECT name, alias, version FROM registered_model_aliases"
    run_pipeline(tmp_path, "promote", "--rollback")
    assert query_store(tmp_path, alias_query) == [("shapes", "champion", 1)]

    # This compares with the stored version's answers.json, and finds version 2 by its sha256 tag.
    run_pipeline(tmp_path, "promote", read_runs(tmp_path)[1].id)
    assert query_store(tmp_path, alias_query) == [("shapes", "champion", 2)]
    tags = dict(query_store(tmp_path, "SELECT key, value FROM registered_model_tags"))
    assert tags["earlier_champions"] == "[1]"


# The stored served.py imports pipeline.scoring.scorer. That resolves to the code stored with the
# model, unless the process has already imported the installed package.
@pytest.mark.parametrize("imports_package_first", [False, True])
@pytest.mark.usefixtures("leaderboard")  # A pipeline command updates the paths of a moved store.
def test_pyfunc_model_predicts_the_stored_score_rows(imports_package_first, release, moved_project):
    stored_rows = read_stored_scores(release, "int8")
    script = f"import pipeline\n{PREDICT_SCRIPT}" if imports_package_first else PREDICT_SCRIPT
    command = [sys.executable, "-c", script, *(row["path"] for row in stored_rows)]
    run_command(moved_project, *command, MLFLOW_TRACKING_URI="sqlite:///mlflow.db")
    result = read_json(moved_project / "predictions.json")
    uses_stored_code = Path(result["scorer_file"]).parents[2].name == "code"
    assert uses_stored_code != imports_package_first

    columns = ["label", "confidence", "status"]
    assert list(result["rows"][0]) == [*columns, "detail"]
    expected_rows = select_columns(stored_rows, columns)
    assert_rows_match(select_columns(result["rows"], columns), expected_rows, INT8_TOLERANCE)


def test_stored_outbox_entry_is_delivered_to_a_new_store(release, stored_project, tmp_path):
    extract_project(release, tmp_path, ".pipeline")
    (entry,) = (tmp_path / ".pipeline/outbox").glob("[0-9]*")
    metrics, tags = read_json(entry / "facts.json")
    files = {path.name: path.read_bytes() for path in (entry / "files").iterdir()}
    run_pipeline(tmp_path, "runs")

    (run,) = read_runs(tmp_path)
    expected = read_runs(stored_project)[1]
    assert not entry.exists()
    assert run.status == "FINISHED"
    assert run.name == expected.name
    assert run.params == expected.params
    assert run.metrics == expected.metrics | metrics
    assert run.tags["training_id"] == expected.tags["training_id"]
    assert run.tags.items() >= tags.items()
    assert run.artifacts.items() >= files.items()
    assert run.artifacts.keys() == expected.artifacts.keys()
