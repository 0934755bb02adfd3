"""Each stage declares exactly the code that it imports."""

from grimp import build_graph

from pipeline.config.validation import read_yaml
from scripts.update_dvc_deps import list_code_dependencies
from tests.support import ROOT

STAGES = read_yaml(ROOT / "dvc.yaml")["stages"]


def test_stage_names_are_the_public_names():
    assert list(STAGES) == ["fetch", "preprocess", "train", "evaluate", "export"]


def test_code_dependencies_match_the_import_graph():
    graph = build_graph("pipeline", cache_dir=None)
    for name, stage in STAGES.items():
        declared = [path for path in stage["deps"] if path.startswith("pipeline/")]
        expected = list_code_dependencies(graph, name)
        assert declared == expected, "Run `python scripts/update_dvc_deps.py`."
