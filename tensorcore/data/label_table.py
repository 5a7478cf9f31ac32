"""Parses a label file as a table: detects its encoding, delimiter, header and columns."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tensorcore.data.files import read_bytes
from tensorcore.data.image_files import IMAGE_SUFFIXES

MAX_LABEL_BYTES = 128 << 20
MAX_LINE_COUNT = 3_000_000
MAX_LINE_LENGTH = 4096

_MAX_HEADER_ROW_COUNT = 5
_SAMPLE_ROW_COUNT = 50
_IMAGE_NAME = rf"(?i:.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?"
#: Patterns for the two cells of a space-delimited row, either of which may contain spaces.
_SPACE_DELIMITED_ROWS = (
    rf"({_IMAGE_NAME}) +(.+)",
    rf"(n?\d+) +({_IMAGE_NAME})",
    r"(.+?) +(n\d{8}(?: [ n\d]*)?|[^ ]+)",
)
_FILE_HEADING = re.compile(r"(image|img|file)?_?(name|path|id|file)?s?")
_LABEL_HEADING = re.compile(r"(label|class|target|category|wnid|synset)s?(_?(index|idx|id|name))?")
_ROW_INDEX_HEADING = re.compile(r"|index|idx?|row|level_\d+|unnamed:_[\d.]+")

#: Returns the class index in a cell, or None if the cell is not a label.
type LabelParser = Callable[[str], int | None]


class LabelRow(NamedTuple):
    line_number: int
    file_name: str
    label_cell: str


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def iter_label_rows(path: Path, parse_label: LabelParser) -> Iterator[LabelRow]:
    """Yield the rows that have a label. Raises ValueError or csv.Error if the table is malformed or ambiguous."""
    rows = _split_rows(_read_text(path), parse_label)
    leading_rows = enumerate(rows[: _MAX_HEADER_ROW_COUNT + 1])
    data_start = next((index for index, row in leading_rows if _is_data_row(row.cells, parse_label)), None)
    if data_start is None:
        raise ValueError("found no rows of a file name and a class index, name or WordNet id")
    header = rows[data_start - 1].cells if data_start else []
    rows = rows[data_start:]
    if all(len(row.cells) == 1 for row in rows):
        raise ValueError(
            "it has one column, and needs file names and labels. If it is the devkit's ground truth, its ids "
            "are not class indices: omit it, because validation images are labelled by their file names"
        )
    file_column, label_columns = _select_columns(header, [row.cells for row in rows[:_SAMPLE_ROW_COUNT]], parse_label)
    for line_number, cells in rows:
        if len(cells) <= max(file_column, label_columns[0]) or not cells[file_column]:
            raise ValueError(f"line {line_number} needs a file name and a label, and has {' '.join(cells)[:80]!r}")
        label_cells = [cell for column, cell in enumerate(cells) if cell and column in label_columns]
        if len(label_cells) > 1 and len(set(map(parse_label, label_cells))) > 1:
            raise ValueError(f"several columns could be the label on line {line_number}; name one 'label' in a header")
        if label_cells:  # pandas writes a missing label as an empty cell.
            yield LabelRow(line_number=line_number, file_name=cells[file_column], label_cell=label_cells[0])


def _read_text(path: Path) -> str:
    content = read_bytes(path, MAX_LABEL_BYTES)
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start:,} is not {error.encoding.upper()} text; save it as UTF-8") from error


def _split_rows(text: str, parse_label: LabelParser) -> list[_Row]:
    """Split each non-empty line at the delimiter that yields the most data rows."""
    all_lines = re.split(r"\r\n?|\n", text, maxsplit=MAX_LINE_COUNT)
    if len(all_lines) > MAX_LINE_COUNT:
        raise ValueError(f"it is over the limit of {MAX_LINE_COUNT:,} lines")
    lines = [(number, line) for number, line in enumerate(all_lines, 1) if line.strip(",;| \t\x1a")]
    if long_line_numbers := [number for number, line in lines if len(line) > MAX_LINE_LENGTH]:
        raise ValueError(f"line {long_line_numbers[0]} is over the limit of {MAX_LINE_LENGTH:,} characters")
    lines = [(number, line) for number, line in lines if not line.startswith(("# ", "sep="))]

    def count_data_rows(delimiter: str) -> int:
        sample = (_split_line(line, delimiter) for _, line in lines[:_SAMPLE_ROW_COUNT])
        return sum(len(cells) > 1 and _is_data_row(cells, parse_label) for cells in sample)

    delimiter = max("\t;,| ", key=count_data_rows)
    return [_Row(line_number=number, cells=_split_line(line, delimiter)) for number, line in lines]


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter != " ":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    line = line.replace("\t", " ").strip()
    match = next(filter(None, (re.fullmatch(pattern, line) for pattern in _SPACE_DELIMITED_ROWS)), None)
    return [cell.strip('"') for cell in match.groups()] if match else [line]


def _is_data_row(cells: list[str], parse_label: LabelParser) -> bool:
    """A header may contain "file", which is a class name, and pandas' numbered columns follow an empty heading."""
    has_label = any(parse_label(cell) is not None for cell in cells if cell.lower() != "file")
    return (has_label and cells[0] != "") or any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells)


def _select_columns(header: list[str], rows: list[list[str]], parse_label: LabelParser) -> tuple[int, list[int]]:
    """Return the file column, and every column that could be the label. Those must agree on each row."""
    first_row = rows[0]
    columns = range(len(first_row))
    headings = dict(enumerate(cell.lower().replace(" ", "_") for cell in header if len(header) == len(columns)))
    file_columns = [column for column in columns if first_row[column].lower().endswith(IMAGE_SUFFIXES)]
    file_columns += [column for column, heading in headings.items() if heading and _FILE_HEADING.fullmatch(heading)]
    file_columns += [column for column in columns if parse_label(first_row[column]) is None]
    file_column = file_columns[0] if file_columns else 0
    candidates = [column for column in columns if column != file_column]
    if headings:
        candidates = [
            column
            for column in candidates
            if column > file_column or not _ROW_INDEX_HEADING.fullmatch(headings[column])
        ]
        candidates = [column for column in candidates if _LABEL_HEADING.fullmatch(headings[column])] or candidates
        candidates = [column for column in candidates if headings[column] == "label"] or candidates
    elif 0 < file_column < columns[-1] and _has_row_index(rows):
        candidates.remove(0)
    return file_column, candidates or [len(columns)]


def _has_row_index(rows: list[list[str]]) -> bool:
    """Return whether the first column numbers the rows, from 0 or from 1."""
    first_index = 1 if rows[0][0] == "1" else 0
    return all(row[0] == str(index) for index, row in enumerate(rows, first_index))
