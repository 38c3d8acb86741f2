"""What the readers of images share: limits, gzip, and one error for every damaged file."""

import csv
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from boundprop.errors import BoundpropError, FormatError

Shape = tuple[int, ...]

MOST_IMAGES = 2**24
MOST_VALUES = 2**24  # in one image
MOST_WHOLE_BYTES = 2**30  # in an array that cannot be streamed

_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, csv.Error)


class Raw(NamedTuple):
    """One image as its file has it. A label is a class's number or name."""

    name: str
    label: int | str | None
    values: np.ndarray


def kind(path: Path) -> str:
    """The suffix that says what a file holds, under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def opened(path: Path) -> IO[bytes]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rb")


@contextmanager
def reading(path: Path | str, *more: type[Exception]) -> Iterator[None]:
    """Name the file in whatever goes wrong, `more` included."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *more)
    try:
        yield
    except BoundpropError:
        raise
    except UnicodeError as error:
        raise FormatError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except damage as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise FormatError(f"cannot read {path}: {cause or type(error).__name__}") from error
