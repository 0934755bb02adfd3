"""Escaping of user-supplied CSV cells, so that a spreadsheet does not run them as formulas."""

import re

FORMULA_PREFIX_PATTERN = re.compile(r"\s*[=+\-@]")
SAFE_TEXT_PATTERN = re.compile(r"[=+\-@]|-\d+")  # A single symbol, or a negative integer.


def escape_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if FORMULA_PREFIX_PATTERN.match(text) and not SAFE_TEXT_PATTERN.fullmatch(text):
        return f"'{text}"
    return text


def escape_path(path: str) -> str:
    """Prefix a formula-like `path` with "./", which unlike an apostrophe keeps the path valid."""
    return f"./{path}" if FORMULA_PREFIX_PATTERN.match(path) else path
