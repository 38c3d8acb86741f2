"""Write a file whole or not at all."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from boundprop.errors import SpecError


def writable(location: str | os.PathLike[str], *others: str | Path | None) -> Path:
    """Make a file's folder, and refuse before the work what could or must not be written after."""
    path = Path(location)
    if path.is_dir() or any(other and Path(other).resolve() == path.resolve() for other in others):
        raise SpecError(f"{path} is a folder, or a file that this run uses: name another")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    folder, device = path.resolve().parent, path.exists() and not path.is_file()
    placed = device or (folder.is_dir() and os.access(folder, os.W_OK))
    if not placed or (path.exists() and not os.access(path, os.W_OK)):
        raise SpecError(f"{path} cannot be written: the file and its folder must allow it")
    return path


def replace_file(path: Path, parts: Iterable[bytes]) -> None:
    """Replace the file in one step, so that a kill leaves either the old one or the new."""
    fresh = path.with_name(f"{path.name}.part")
    try:
        with fresh.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)
