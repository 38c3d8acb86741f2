"""CSV files: a label and pixels in each row, as ERAN and DeepG have them, or labels alone."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boundprop.io.images import files
from boundprop.io.images.files import Raw

SUFFIXES = {".csv", ".tsv", ".txt"}
LONGEST_LINE = 2**24
MOST_EMPTY_ROWS = 2**20
MOST_HEADER_ROWS = 20
_LABEL_COLUMNS = ("label", "labels", "class", "target", "y")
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
            if cells and not cells[0].startswith("#"):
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
        column = next((k for k, name in enumerate(header) if name in _LABEL_COLUMNS), skipped)
        for line, cells in itertools.chain([first], rows):
            if len(cells) != width:
                raise ValueError(f"line {line} has {len(cells)} cells, and line {first[0]} {width}")
            label = cells.pop(column).strip()
            yield Raw(f"{path.name}:{line}", label, _numbers(line, cells[skipped:]))


def labels(path: Path) -> list[list[str]]:
    """Rows of a label, or of a file name and a label, without their header."""
    with files.reading(path):
        rows = [[cell.strip() for cell in cells] for _, cells in _rows(path)]
        if len(widths := set(map(len, rows))) != 1 or max(widths) > 2:
            raise ValueError("each row must hold a label, or a file name and a label")
        return rows[rows[0][-1].lower() in _LABEL_COLUMNS :]
