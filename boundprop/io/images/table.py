"""CSV files: a label and pixels in each row, as ERAN and DeepG have them, or labels alone."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boundprop.io import files
from boundprop.io.images.raw import Raw

SUFFIXES = {".csv", ".tsv", ".txt"}
LONGEST_LINE = 2**24
MOST_EMPTY_ROWS = 2**20
MOST_HEADER_ROWS = 20
_LABEL_COLUMNS = ("label", "labels", "class", "target", "y")
_NAME_COLUMNS = ("file", "filename", "file_name", "path", "image", "name")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|-?inf", re.IGNORECASE)

Row = tuple[int, list[str]]


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(LONGEST_LINE):
        if len(line) == LONGEST_LINE:
            raise ValueError(f"a line is past the limit of {LONGEST_LINE:,} characters")
        yield line


def _rows(path: Path) -> Iterator[Row]:
    """Each line's number and cells, without empty rows, comments or empty cells at the end."""
    with io.TextIOWrapper(files.opened(path), "utf-8-sig", newline="") as text:
        lines = _lines(text)
        head = list(itertools.islice(lines, MOST_HEADER_ROWS))
        # Numbers with decimal commas hold at most one comma each, so they never outvote the rest.
        votes = {d: max((line.count(d) for line in head), default=0) for d in ";\t|,"}
        delimiter = max(votes, key=lambda d: votes[d] / (2.5 if d == "," else 1))
        reader = csv.reader(
            itertools.chain(head, lines), delimiter=delimiter, skipinitialspace=True
        )
        empty = 0
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells and not cells[0].startswith("# "):
                yield reader.line_num, cells
            elif (empty := empty + 1) > MOST_EMPTY_ROWS:
                raise ValueError(f"it is past the limit of {MOST_EMPTY_ROWS:,} empty rows")


def _is_header(cells: list[str]) -> bool:
    """Mostly words, or columns that are numbered 0, 1, 2, ..., as pandas writes them."""
    numbers = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell.strip())]
    counting = any(numbers == [str(first + k) for k in range(len(numbers))] for first in (0, 1))
    return 2 * len(numbers) < len(cells) or len(cells) == 1 or (counting and len(numbers) > 8)


def _numbers(line: int, cells: list[str]) -> np.ndarray:
    try:
        return np.array(cells, np.float64)
    except ValueError:
        for cell in cells:
            if not _NUMBER.fullmatch(cell.strip()):
                raise ValueError(f"line {line} holds {cell[:40]!r}, not a number") from None
        return np.array([cell.replace(",", ".") for cell in cells], np.float64)


def read(path: Path) -> Iterator[Raw]:
    with files.reading(path):
        rows = _rows(path)
        header: list[str] = []
        for first in itertools.islice(rows, MOST_HEADER_ROWS):
            if not _is_header(first[1]):
                break
            header = max([cell.strip().lower() for cell in first[1]], header, key=len)
        else:
            raise ValueError("no row holds a label and pixels, separated by commas or semicolons")
        width = len(first[1])
        if len(header) > width:
            raise ValueError(f"line {first[0]} has {width} cells, and the header {len(header)}")
        header = header if len(header) == width else []
        skipped = int(header[:1] in ([""], ["id"], ["index"], ["unnamed: 0"]))
        column = _column(header, _LABEL_COLUMNS) or skipped
        order = _in_order((header[:column] + header[column + 1 :])[skipped:])
        for line, cells in itertools.chain([first], rows):
            if len(cells) != width:
                raise ValueError(f"line {line} has {len(cells)} cells, and line {first[0]} {width}")
            label = cells.pop(column).strip()
            yield Raw(f"{path.name}:{line}", label, _numbers(line, cells[skipped:])[order])


def _in_order(header: list[str]) -> list[int] | slice:
    """Columns such as pixel1, pixel10, pixel2 go by their numbers."""
    parts = [re.fullmatch(r"(\D*)(\d{1,9})", name) for name in header]
    if not all(parts) or len({part[1] for part in parts if part}) != 1:
        return slice(None)
    return np.argsort([int(part[2]) for part in parts if part], kind="stable").tolist()


def labels(path: Path) -> list[tuple[str, str]]:
    """Each row's file name, which may be empty, and its label."""
    with files.reading(path):
        rows = [(line, [cell.strip() for cell in cells]) for line, cells in _rows(path)]
        if not rows:
            raise ValueError("it holds no labels")
        for start, (_, cells) in enumerate(rows[:MOST_HEADER_ROWS], 1):
            header = [cell.lower() for cell in cells]
            if (label := _column(header, _LABEL_COLUMNS)) is not None:
                rows = rows[start:]
                break
        else:
            header, label = rows[0][1], len(rows[0][1]) - 1
            if len(header) > 2:
                raise ValueError("it has several columns, and none is headed 'label'")
        name = _column(header, _NAME_COLUMNS, int(label == 0) if len(header) > 1 else None)
        for line, cells in rows:
            if not max(label, name or 0) < len(cells) <= len(header):
                raise ValueError(f"line {line} has {len(cells)} cells, not {len(header)}")
        return [("" if name is None else cells[name], cells[label]) for _, cells in rows]


def _column(header: list[str], names: tuple[str, ...], default: int | None = None) -> int | None:
    return next((header.index(name) for name in names if name in header), default)
