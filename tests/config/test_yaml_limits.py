"""Limits on the size of the YAML files that users edit, and on their error messages."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.params import load_params
from pipeline.config.validation import MAX_YAML_SIZE, read_yaml
from pipeline.utils.errors import PipelineError
from tests.support import ROOT

LOAD_WITH_MEMORY_LIMIT = """
import pathlib, resource, sys
from pipeline.config.descriptor import load_descriptor
from pipeline.config.params import load_params
from pipeline.config.recipe import load_recipe
from pipeline.config.recipe_input import load_recipe_input
from pipeline.utils.errors import PipelineError

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
for load in (load_params, load_recipe, load_recipe_input, load_descriptor):
    try:
        load(pathlib.Path(sys.argv[1]))
    except PipelineError as error:
        print(error)
"""


def nest_aliases(template, level_count):
    """Return a flow sequence in which each level refers to the previous one nine times."""
    levels = ["&a0 {key: value}"]
    for level in range(1, level_count):
        levels.append(f"&a{level} " + template.format(", ".join([f"*a{level - 1}"] * 9)))
    return f"[{', '.join(levels)}]"


OVERSIZED_VALUES = {
    "nested aliases": nest_aliases("[{}]", 12),
    "nested merges": nest_aliases("{{<<: [{}]}}", 12),
    "repeated text": f"[&a {'x' * 10_000}{', *a' * 1000}]",
    "recursive alias": "&a [*a]",
    "deep nesting": "[" * 600 + "]" * 600,
    "large file": "x" * MAX_YAML_SIZE,
}


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits all allocations on Linux")
@pytest.mark.parametrize("name", OVERSIZED_VALUES)
def test_every_loader_rejects_an_oversized_document_in_one_line(tmp_path, name):
    path = tmp_path / "file.yaml"
    path.write_text(f"seed: {OVERSIZED_VALUES[name]}")
    command = [sys.executable, "-c", LOAD_WITH_MEMORY_LIMIT, path]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60).splitlines()
    assert len(lines) == 4
    assert all("file.yaml exceeds the limit of" in line for line in lines)


@pytest.mark.parametrize(
    "content",
    [
        f"seed: {nest_aliases('[{}]', 4)}",
        f"seed: 0\ndata: {{source: {'x' * 5000}}}",
        'seed: 0\ndata: {source: "two\\nlines"}',
        f"seed: {'9' * 5000}",
        f"seed: *{'a' * 5000}",
        "seed: 2024-13-01",
        "seed: !!bool maybe",
    ],
    ids=lambda content: content[:30],
)
def test_error_message_is_one_short_line(tmp_path, content):
    path = tmp_path / "params.yaml"
    path.write_text(content)
    with pytest.raises(PipelineError) as error:
        load_params(path)
    message = str(error.value).removeprefix(str(path))
    assert len(message) < 600
    assert "\n" not in message


@given(st.lists(st.integers(), max_size=20), st.integers(1, 100))
def test_aliases_within_the_limits_are_expanded(tmp_path, values, alias_count):
    path = tmp_path / "file.yaml"
    path.write_text(f"[&a {values}{', *a' * alias_count}]")
    assert read_yaml(path) == [values] * (alias_count + 1)
