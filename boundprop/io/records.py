"""Results as JSON Lines: one record for each input, written as it finishes, and read to resume.

A better record is appended, and the last one for an input counts. So nothing is lost before its
replacement is written.
"""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from boundprop.errors import FormatError
from boundprop.io.atomic import replace_file

Record = dict[str, Any]

FORMAT = 1
LONGEST_LINE = 2**28
STATUSES = ("verified", "falsified", "unknown")
COLUMNS = ("index", "name", "label", "status", "misclassified", "seconds")
_MORE_COLUMNS = {
    "radius": ("proved", "broken", "counterexample"),
    "spectrum": ("frequencies", "proved", "broken"),
}
_OPENING = b'{"format": '


def line(record: Record) -> bytes:
    return json.dumps({"format": FORMAT} | record, allow_nan=False).encode() + b"\n"


def read(path: Path) -> Iterator[Record]:
    """Every record, but for a last line that a kill or a full disk cut short."""
    with path.open("rb") as file:
        for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
            if len(text) == LONGEST_LINE:
                raise FormatError(f"{path} has a line past the limit of {LONGEST_LINE:,} bytes")
            try:
                record = json.loads(text)
            except (ValueError, RecursionError):
                torn = _OPENING.startswith(text[: len(_OPENING)]) and text.splitlines() == [text]
                if torn or not text.decode("utf-8-sig", "replace").strip():
                    continue
                record = None
            yield _checked(record, f"line {number} of {path}")


def _checked(record: Any, where: str) -> Record:
    match record:
        case {"format": version} if version != FORMAT:
            raise FormatError(f"{where} has format {version!r}, and this version reads {FORMAT}")
        case {
            "format": _,
            "index": int(index),
            "status": status,
            "misclassified": bool(),
            "seconds": int() | float(),
            "run": {"command": str()},
        } if index >= 0 and status in STATUSES:
            return record
    raise FormatError(f"{where} is not a result of boundprop")


def rows(path: Path) -> list[dict[str, Any]]:
    """The row of each input's last record."""
    return list({record["index"]: row(record) for record in read(path)}.values())


@contextmanager
def appending(
    path: Path, check: Callable[[Record], object]
) -> Iterator[Callable[[list[Record]], None]]:
    """A function that adds records to a file, whose earlier records must all pass `check`.

    If `check` raises, the file is left as it was. Otherwise it has one record for each input as the
    block starts, and again if the block ends well.
    """
    with ExitStack() as stack:
        if path.is_file() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path = path.resolve()
            stack.enter_context(_locked(path))
        indices: list[int] = []
        if path.is_file():
            for record in read(path):
                check(record)
                indices.append(record["index"])
            indices = _compacted(path, indices)

        def append(records: list[Record]) -> None:
            data = memoryview(b"".join(map(line, records)))
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError as error:
                raise FormatError(
                    f"cannot write {path}: {error.strerror}. The results so far are kept, "
                    "and the same command resumes"
                ) from error
            indices.extend(record["index"] for record in records)

        with path.open("ab", buffering=0) as file:
            yield append
        if path.is_file():
            _compacted(path, indices)


def _compacted(path: Path, indices: list[int]) -> list[int]:
    """Drop replaced records and a torn line. The lists hold each record's index, in file order."""
    kept = set({index: n for n, index in enumerate(indices)}.values())
    if len(kept) < len(indices) or not _ends_a_line(path):
        replace_file(path, (line(record) for n, record in enumerate(read(path)) if n in kept))
    return [indices[n] for n in sorted(kept)]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases the lock when a run is killed, so it never goes stale."""
    lock = FileLock(f"{path}.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FormatError(f"another run is writing to {path}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read() in (b"", b"\n")


def row(record: Record) -> dict[str, Any]:
    """A record without its images."""
    more = _MORE_COLUMNS.get(record["run"]["command"], ("margin", "reason", "counterexample"))
    flat = {name: record.get(name) for name in (*COLUMNS, *more)}
    match flat.get("counterexample"):
        case {"parameters": dict(parameters)}:
            numbers = (f"{k} = {v}" for k, v in parameters.items() if isinstance(v, int | float))
            flat["counterexample"] = (
                ", ".join(numbers) or f"see {', '.join(parameters)} in the record"
            )
    return flat


def write_csv(rows: list[dict[str, Any]], path: Path) -> None:
    """In the order of the data set, with the byte-order mark that Excel needs to read UTF-8."""
    columns = dict.fromkeys([*COLUMNS, *(name for flat in rows for name in flat)])
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for flat in sorted(rows, key=lambda flat: flat["index"]):
            writer.writerow({name: _cell(value) for name, value in flat.items()})


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
