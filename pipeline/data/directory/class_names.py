"""Normalization, comparison and ordering of class names."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict

from pipeline.data.directory.layout import LayoutEntry
from pipeline.data.directory.listing import DirectoryListing

logger = logging.getLogger(__name__)


def unify_spellings(
    class_names: list[str], listing: DirectoryListing, layout: list[LayoutEntry]
) -> list[str]:
    """Replace each class name by its most frequent spelling, merging Cat with cat and 1.0 with 1.

    Single letters, such as A and a, and sibling directories remain separate classes.
    """
    spellings_by_key: dict[str, list[str]] = defaultdict(list)
    for name, _ in Counter(class_names).most_common():
        spellings_by_key[compute_class_key(name)].append(name)
    sibling_counts = Counter(
        (entry.split, compute_class_key(entry.class_name))
        for entry in set(layout)
        if entry.class_name
    )
    sibling_keys = {key for (_, key), count in sibling_counts.items() if count > 1}

    replacements = {}
    for key, spellings in spellings_by_key.items():
        is_letter = len(key) == 1 and key.isalpha()
        for name in spellings:
            spelling = name if is_letter or key in sibling_keys else spellings[0]
            replacements[name] = _normalize_class_name(spelling)
            if replacements[name] != _normalize_class_name(name):
                logger.info(f"Reading the label {name} in {listing.folder} as {spelling}.")
    return [replacements[name] for name in class_names]


def _normalize_class_name(name: str) -> str:
    """Compose accents, which macOS decomposes, and escape non-UTF-8 bytes from old archives."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text).strip()


def compute_class_key(name: str) -> str:
    """Return a key that is equal for all spellings of one class name."""
    return re.sub(r"^(\d+)\.0$", r"\1", _normalize_class_name(name).casefold())


def compute_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts 2 before 10."""
    tokens = re.split(r"([0-9]+)", name.lower())  # The numbers are at the odd indices.
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name
