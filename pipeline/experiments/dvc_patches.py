"""Workarounds for two bugs in DVC's temporary and queued experiments, applied on import."""

import functools
import re
from pathlib import Path
from typing import Any

from configobj import ConfigObj
from dvc.stage import cache as run_cache

RUN_CACHE_ENTRY_PATTERN = r"[0-9a-f]{64}"


def load_newest_run_cache_entry(stage_cache: Any, stage: Any) -> Any:
    """Replace `StageCache._load`, which also reads the temporary file of a concurrent writer."""
    key = run_cache._get_stage_hash(stage)
    entries = [
        entry
        for entry in Path(stage_cache._get_cache_dir(key)).glob("*")
        if re.fullmatch(RUN_CACHE_ENTRY_PATTERN, entry.name)
    ]
    if not entries:
        return None
    newest_entry = max(entries, key=lambda entry: entry.stat().st_mtime)
    return stage_cache._load_cache(key, newest_entry.name)


run_cache.StageCache._load = load_newest_run_cache_entry
# DVC writes an experiment's config files as ASCII, although they contain the project path.
ConfigObj.__init__ = functools.partialmethod(ConfigObj.__init__, encoding="utf8")
