"""The text of a VNN-LIB file as nested lists of words, within stated limits."""

import io
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from boundprop.errors import FormatError
from boundprop.io import files

MAX_CHARACTERS = 2**27
MAX_DEPTH = 200
MAX_DIGITS = 1200  # Any float64 can be written exactly in fewer.

Term = str | list[Any]

_COMMENT = re.compile(r";[^\n]*")
# Most lists are plain words on one line, and are taken whole.
_TOKEN = re.compile(r"\([^()\[\n]*+\)|[()\n]|[^\s()\[]+|\[[^\[\]()]*\]|\[")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?0*[0-9]{1,3})?")


def read_text(path: Path) -> str:
    with files.reading(path):
        # Only a comment can hold a character outside ASCII, so a replaced one changes nothing.
        with io.TextIOWrapper(files.opened(path), "utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it holds more than the limit of {MAX_CHARACTERS:,} characters")
        if "\0" in text:
            raise ValueError("it is not UTF-8 text: save it as UTF-8, or end a gzip's name in .gz")
    return text


def commands(text: str) -> Iterator[tuple[int, list[Term]]]:
    """Each top-level list, and the line where it starts. `X [0, 1]` becomes the word `X[0,1]`."""
    line = start = 1
    outer: list[list[Term]] = []
    current: list[Term] = []
    for token in _TOKEN.findall(_COMMENT.sub("", text)):
        if token == "(":
            if not outer:
                start = line
            elif len(outer) == MAX_DEPTH:
                raise FormatError(f"line {line}: nesting is past the limit of {MAX_DEPTH} levels")
            outer.append(current)
            current = []
        elif token == "\n":
            line += 1
        elif token[0] == "(":
            if outer:
                current.append(token[1:-1].split())
            else:
                yield line, token[1:-1].split()
        elif not outer:
            raise FormatError(f"line {line}: expected '(' or a ';' comment, not {shown(token)}")
        elif token == ")":
            closed, current = current, outer.pop()
            if outer:
                current.append(closed)
            else:
                yield start, closed
        elif token[0] == "[":
            name = current.pop() if current else None
            if not isinstance(name, str) or "[" in name or token == "[":
                raise FormatError(
                    f"line {line}: {shown(token)} is not an index that follows a name"
                )
            current.append(
                name + ",".join(part.strip() for part in token[1:-1].split(",")).join("[]")
            )
            line += token.count("\n")
        else:
            current.append(token)
    if outer:
        raise FormatError(f"line {start}: this '(' is never closed; is the file truncated?")


def number(word: str) -> Decimal | None:
    """The exact value of a numeral, or None for any other word."""
    if len(word) > MAX_DIGITS:
        raise FormatError(f"{shown(word)} is past the limit of {MAX_DIGITS} characters")
    return Decimal(word) if _NUMBER.fullmatch(word) else None


def shown(term: Term) -> str:
    """The start of a term, for a message."""
    if isinstance(term, list):
        term = f"({' '.join(part if isinstance(part, str) else '(...)' for part in term[:8])})"
    return repr(term if len(term) <= 60 else term[:57] + "...")
