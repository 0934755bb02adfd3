"""Plain-text tables with aligned columns."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], alignments: str = "") -> str:
    """Return `rows` as lines of text, with two spaces between columns.

    `alignments` has one character per column: "<" for left or ">" for right. Columns beyond its
    length are left-aligned.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = alignments.ljust(len(widths), "<")
    row_format = "  ".join(
        f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True)
    )
    return "".join(row_format.format(*row).rstrip() + "\n" for row in rows)
