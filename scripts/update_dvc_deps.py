"""Rewrite each stage's code dependencies in dvc.yaml from the import graph."""

import re
from pathlib import Path

from grimp import ImportGraph, build_graph

ROOT = Path(__file__).resolve().parent.parent
DVC_YAML = ROOT / "dvc.yaml"
# stages/__main__.py imports these by name, which the import graph does not show.
ENTRY_MODULES = ("pipeline.stages.__main__", "pipeline.config.params")
STAGE_PATTERN = re.compile(
    r"(?P<head>cmd: python -m pipeline\.stages (?P<stage>\w+)\n(?:.*\n)*?)(?: +- pipeline/.*\n)+"
)


def list_code_dependencies(graph: ImportGraph, stage: str) -> list[str]:
    """Return the modules that `stage` imports, and their templates, as relative paths."""
    entry_modules = {*ENTRY_MODULES, f"pipeline.stages.{stage}"}
    modules = entry_modules.union(*map(graph.find_upstream_modules, entry_modules))
    paths = {"pipeline/__init__.py"}
    for module in modules:
        stem = module.replace(".", "/")
        candidates = (f"{stem}.py", f"{stem}.html")
        paths.update(path for path in candidates if (ROOT / path).is_file())
    return sorted(paths)


def render_dvc_yaml() -> str:
    """Return the text of dvc.yaml with up-to-date code dependencies."""
    graph = build_graph("pipeline", cache_dir=None)

    def render_stage(match: re.Match[str]) -> str:
        paths = list_code_dependencies(graph, match["stage"])
        return match["head"] + "".join(f"      - {path}\n" for path in paths)

    return STAGE_PATTERN.sub(render_stage, DVC_YAML.read_text())


if __name__ == "__main__":
    DVC_YAML.write_text(render_dvc_yaml())
