"""What the readers of files share: gzip, and one error for every damaged file."""

import csv
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from boundprop.errors import BoundpropError, FormatError, first_line

_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, csv.Error)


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
        cause = getattr(error, "strerror", None) or first_line(error)
        raise FormatError(f"cannot read {path}: {cause}") from error
