"""Chunks as Dask tasks. Dask does the scheduling, and redoes the tasks of a worker that dies."""

import itertools
import logging
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from boundprop.errors import BoundpropError
from boundprop.io.images import Sample
from boundprop.io.records import Record
from boundprop.runs.jobs import Job

try:
    import cloudpickle
    import distributed
except ImportError:
    raise BoundpropError("several workers need Dask: pip install distributed") from None

LOOPBACK = "127.0.0.1"


class Cluster:
    """A `Pool` that keeps two chunks in flight for each worker, so that the images still stream."""

    def __init__(self, client: distributed.Client, threads: int | None) -> None:
        self.client, self.threads = client, threads

    @property
    def workers(self) -> int:
        return max(1, len(self.client.nthreads()))

    def map(self, job: Job, chunks: Iterable[list[Sample]]) -> Iterator[list[Record]]:
        # A task, unlike scattered data, can be made again when the workers that held it die.
        shared = self.client.submit(pickle.loads, cloudpickle.dumps(job), pure=False)
        running, chunks = distributed.as_completed(loop=self.client.loop), iter(chunks)
        while True:
            addresses = list(self.client.nthreads())
            for chunk in itertools.islice(
                chunks, max(0, 2 * max(1, len(addresses)) - running.count())
            ):
                running.add(
                    self.client.submit(
                        _work, shared, _Whole(chunk), addresses, self.threads, pure=False
                    )
                )
            if running.is_empty():
                return
            try:
                yield next(running).result()
            except distributed.KilledWorker as error:
                raise BoundpropError(
                    "one chunk killed several workers: they may lack memory"
                ) from error


class _Whole:
    """Hides a chunk from Dask, which would search a list for tasks."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


def gpu_of(address: str, addresses: Iterable[str], gpus: int) -> str | None:
    """The workers of one host take its GPUs in turn."""
    host = address.rpartition(":")[0]
    neighbours = sorted(a for a in {address, *addresses} if a.rpartition(":")[0] == host)
    return f"cuda:{neighbours.index(address) % gpus}" if gpus else None


def _work(job: Job, chunk: _Whole, addresses: list[str], threads: int | None) -> list[Record]:
    if threads is not None:
        torch.set_num_threads(threads)
    address = distributed.get_worker().address
    return job(chunk.samples, gpu_of(address, addresses, torch.cuda.device_count()))


@contextmanager
def cluster(workers: int | None, scheduler: str | None) -> Iterator[Cluster]:
    """A connection to a scheduler, or to new `workers` that only this machine can reach."""
    with ExitStack() as stack:
        address: Any = scheduler
        if workers is not None:
            local = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=LOOPBACK,
                dashboard_address=None,
                # With no dashboard Dask still serves a health check, by default on a fixed port.
                scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
                worker_dashboard_address=None,
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
            address = stack.enter_context(local)
        try:
            client = stack.enter_context(distributed.Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            raise BoundpropError(f"cannot reach the scheduler {scheduler!r}: {error}") from error
        yield Cluster(client, workers and max(1, torch.get_num_threads() // workers))
