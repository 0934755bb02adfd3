"""Reading of labels from a CSV file that a spreadsheet or `pipeline score` wrote."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pipeline.data.directory.image_lookup import AMBIGUOUS_INDEX, ImageLookup
from pipeline.data.directory.layout import parse_split_name
from pipeline.data.directory.listing import DirectoryListing
from pipeline.utils.errors import PipelineError

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_HEADERS = ("split", "set", "subset")
DELIMITERS = ",;\t|"
SAMPLE_ROW_COUNT = 1000  # the rows from which the delimiter and the columns are detected
MAX_TABLE_BYTES = 1 << 30


class NotALabelTableError(PipelineError):
    """The file cannot be parsed, names no image, or has no identifiable label column."""


class UnmatchedRow(NamedTuple):
    image_name: str
    line_number: int


@dataclass
class LabelTable:
    labels: dict[int, str] = field(default_factory=dict)  # by index in the listing
    splits: dict[int, str] = field(default_factory=dict)  # by index in the listing
    unmatched_rows: list[UnmatchedRow] = field(default_factory=list)


class _Row(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _NameColumn(NamedTuple):
    """The column of image names, and the delimiter with which it was found."""

    delimiter: str
    column: int


def read_label_table(listing: DirectoryListing, table_name: str) -> LabelTable:
    """Read the table at the relative path `table_name`, detecting its delimiter and columns."""
    path = listing.get_full_path(table_name)
    text = _read_text(Path(path))
    lookup, (delimiter, name_column) = _detect_name_column(text, listing, path)
    rows = _parse_rows(text, delimiter, path)
    headers, sample_rows = _split_header(list(islice(rows, SAMPLE_ROW_COUNT)), lookup, name_column)
    label_column = _find_label_column(headers, sample_rows, name_column, path)
    split_column = next((headers.index(name) for name in SPLIT_HEADERS if name in headers), None)
    column_count = len(headers or sample_rows[0].cells)

    table = LabelTable()
    line_number_by_index: dict[int, int] = {}
    unknown_split_error = ""
    for row in (*sample_rows, *rows):
        image_name = row.get_cell(name_column)
        index = lookup.find_index(image_name)
        if index is None:
            if image_name:
                table.unmatched_rows.append(UnmatchedRow(image_name, row.line_number))
            continue
        if index == AMBIGUOUS_INDEX:
            raise PipelineError(
                f"{path}, line {row.line_number}: {image_name} matches several images. "
                "Include its directory in the name."
            )
        label = _unescape_formula(row.get_cell(label_column))
        if "\n" in label or "\r" in label:
            raise PipelineError(
                f"{path}, line {row.line_number}: the label contains a line break. "
                "Check for an unclosed quote."
            )
        if any(row.cells[column_count:]):
            raise PipelineError(
                f"{path}, line {row.line_number}: the row has more cells than the first row. "
                f"Put quotes around any cell that contains {delimiter!r}."
            )
        if label:
            first_label = table.labels.setdefault(index, label)
            if first_label.casefold() != label.casefold():
                raise PipelineError(
                    f"{path}: {image_name} is labeled {first_label} on line "
                    f"{line_number_by_index[index]}, but {label} on line {row.line_number}. "
                    "Each image must have one label."
                )
        line_number_by_index[index] = row.line_number
        split_name = "" if split_column is None else row.get_cell(split_column)
        if split := parse_split_name(split_name):
            table.splits[index] = split
        elif split_name and label and not unknown_split_error:
            unknown_split_error = (
                f"{path}, line {row.line_number}: {split_name!r} is not a split. "
                "Use train, val or test, or leave the cell empty."
            )
    # A column without any split name is unrelated, even if its header is `set`.
    if table.splits and unknown_split_error:
        raise PipelineError(unknown_split_error)
    return table


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise NotALabelTableError(f"{path} exceeds the 1 GB limit for a label table.")
    content = path.read_bytes()
    try:
        # This recognizes UTF-8 and UTF-16, and never guesses a legacy code page.
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise NotALabelTableError(f"{path} is not valid UTF-8. Save it as CSV UTF-8.") from error


def _parse_rows(text: str, delimiter: str, path: str) -> Iterator[_Row]:
    """Yield the nonempty rows, with whitespace stripped from each cell."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield _Row(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise NotALabelTableError(
            f"{path}, line {line_number}: {error}. Check for an unclosed quote."
        ) from error


def _detect_name_column(
    text: str, listing: DirectoryListing, path: str
) -> tuple[ImageLookup, _NameColumn]:
    """Return the column that names the most images, and the lookup that matches its names."""
    for has_extension in (True, False):
        lookup = ImageLookup(listing, has_extension)
        match_counts = _count_matching_names(text, lookup, path)
        if not match_counts:
            continue
        best, *others = sorted(match_counts, key=lambda candidate: -match_counts[candidate])
        if not has_extension and others and match_counts[others[0]] == match_counts[best]:
            raise PipelineError(
                f"{path}: columns {best.column + 1} and {others[0].column + 1} both match the "
                "image names. Write the names with their file extensions."
            )
        return lookup, best
    raise NotALabelTableError(
        f"{path} has no column of image names, such as {listing.paths[0]}, together with a "
        "second column."
    )


def _count_matching_names(text: str, lookup: ImageLookup, path: str) -> dict[_NameColumn, int]:
    """Count the distinct image names in each column of the first rows, for each delimiter."""
    matches: dict[_NameColumn, set[str]] = defaultdict(set)
    for delimiter in DELIMITERS:
        for row in islice(_parse_rows(text, delimiter, path), SAMPLE_ROW_COUNT):
            if len(row.cells) < 2:
                continue
            for column, cell in enumerate(row.cells):
                if lookup.find_index(cell) is not None:
                    matches[_NameColumn(delimiter, column)].add(cell)
    return {candidate: len(names) for candidate, names in matches.items()}


def _split_header(
    rows: list[_Row], lookup: ImageLookup, name_column: int
) -> tuple[list[str], list[_Row]]:
    """Return the normalized headers (empty if absent) and the data rows, skipping title rows."""
    first_match = next(
        index
        for index, row in enumerate(rows)
        if lookup.find_index(row.get_cell(name_column)) is not None
    )
    for index in reversed(range(first_match)):
        headers = [re.sub(r"[\W_]", "", cell).lower() for cell in rows[index].cells]
        if any(header in LABEL_HEADERS for header in headers):
            return headers, rows[index + 1 :]
    return [], rows[first_match:]


def _find_label_column(headers: list[str], rows: list[_Row], name_column: int, path: str) -> int:
    if headers.count("label") == 1:
        return headers.index("label")
    candidates = {column for column, header in enumerate(headers) if header in LABEL_HEADERS}
    if not candidates:
        nonempty_columns = {column for row in rows for column, cell in enumerate(row.cells) if cell}
        candidates = nonempty_columns - {name_column}
    if len(candidates) != 1 or _is_split_column(rows, min(candidates)):
        raise NotALabelTableError(
            f"{path} has no identifiable label column. Give that column the header `label`."
        )
    return candidates.pop()


def _is_split_column(rows: list[_Row], column: int) -> bool:
    splits = {parse_split_name(row.get_cell(column)) for row in rows}
    return "train" in splits and len(splits) > 1 and "" not in splits


def _unescape_formula(label: str) -> str:
    """Remove the apostrophe with which a score file keeps a label from being read as a formula."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", label)
