"""One job over a data set: skip what the output file already holds, and add the rest to it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from boundprop import __version__
from boundprop.errors import FormatError
from boundprop.io import records
from boundprop.io.images import Sample
from boundprop.io.records import Record
from boundprop.results import Status
from boundprop.runs.jobs import Job
from boundprop.runs.study import Study

# A chunk should take about this long: a kill then loses little, and batches are still large.
CHUNK_SECONDS = 5.0
FIRST_CHUNK, ATTACK_CHUNK, LARGEST_CHUNK = 8, 128, 1024
CHUNK_VALUES = 2**22

_CHANGED = {
    "command": "another command",
    "network": "another model",
    "spec": "another specification",
    "data": "another data set",
    "question": "other options",
}


class Pool(Protocol):
    """Where chunks are done. Their records may come back in any order."""

    @property
    def workers(self) -> int: ...

    def map(self, job: Job, chunks: Iterable[list[Sample]]) -> Iterator[list[Record]]: ...


class InProcess:
    """Does the chunks here, one after another."""

    workers = 1

    def map(self, job: Job, chunks: Iterable[list[Sample]]) -> Iterator[list[Record]]:
        return map(job, chunks)


@dataclass
class _Pace:
    """The size of the next chunk, from the time that the last one took."""

    size: int
    largest: int
    fixed: bool

    @classmethod
    def of(cls, job: Job, study: Study) -> "_Pace":
        values = 1 if study.images is None else math.prod(study.images.shape)
        largest = max(1, min(LARGEST_CHUNK, CHUNK_VALUES // values))
        # An attack's luck depends on its batch, so its batches must not depend on the clock.
        fixed = job.command == "attack"
        return cls(min(ATTACK_CHUNK if fixed else FIRST_CHUNK, largest), largest, fixed)

    def chunks(self, samples: Iterator[Sample], count: int, workers: int) -> Iterator[list[Sample]]:
        while count > 0:
            size = self.size if self.fixed else min(self.size, -(-count // workers))
            if not (chunk := list(itertools.islice(samples, size))):
                raise FormatError("the data set changed during the run")
            count -= len(chunk)
            yield chunk

    def learn(self, found: list[Record]) -> None:
        if not self.fixed:
            each = sum(record["seconds"] for record in found) / len(found)
            self.size = int(min(1 + CHUNK_SECONDS / max(each, 1e-6), 16 * self.size, self.largest))


def execute(
    job: Job,
    study: Study,
    output: Path | None,
    seen: Callable[[Record], None],
    pool: Pool,
    chosen: Collection[int] | None,
) -> None:
    """Give `seen` each image's record, whether it is new or was kept from an earlier run.

    A record that other options might improve is done again, unless the same effort went into it.
    A falsified record gives way only to another.
    """
    run = {
        "command": job.command,
        "network": study.network_digest,
        "spec": study.spec_digest,
        "data": study.data_digest(study.count),
        "question": job.question,
        "count": study.count,
        "effort": repr(job.effort),
        "version": __version__,
    }
    pending = set(range(study.count) if chosen is None else chosen)
    digests = {study.count: run["data"]}

    def check(record: Record) -> None:
        then = record["run"]
        if isinstance(count := then.get("count"), int) and 0 < count < study.count:
            digests[count] = digests.get(count) or study.data_digest(count)
        for key, change in _CHANGED.items():
            if then.get(key) != (digests.get(count, "") if key == "data" else run[key]):
                raise FormatError(
                    f"{output} holds results for {change}: name another file, or delete it"
                )

    def stored(indices: set[int]) -> Iterator[Record]:
        if indices and output is not None and output.is_file():
            yield from (record for record in records.read(output) if record["index"] in indices)

    with ExitStack() as stack:
        append = None if output is None else stack.enter_context(records.appending(output, check))
        falsified: set[int] = set()
        for record in stored(pending):
            if not job.may_improve(record) or record["run"].get("effort") == run["effort"]:
                pending.remove(record["index"])
                seen(record)
            elif record["status"] == Status.FALSIFIED:
                falsified.add(record["index"])

        pace = _Pace.of(job, study)
        chunks = pace.chunks(study.samples(pending), len(pending), pool.workers)
        for found in pool.map(job, chunks):
            pace.learn(found)
            falsified -= {x["index"] for x in found if x["status"] == Status.FALSIFIED}
            found = [record | {"run": run} for record in found if record["index"] not in falsified]
            if append is not None:
                append(found)
            for record in found:
                seen(record)
        for record in stored(falsified):
            seen(record)
