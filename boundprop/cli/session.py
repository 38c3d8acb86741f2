"""From the shared options to a study, and from its records to a progress bar and a summary."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from boundprop import cli
from boundprop.errors import FormatError, SpecError
from boundprop.io import files, records, spec_file
from boundprop.io.atomic import writable
from boundprop.io.images import Images
from boundprop.io.models import load
from boundprop.io.records import Record
from boundprop.io.vnnlib import read_vnnlib
from boundprop.results import Result, Results, Status
from boundprop.runs.execute import InProcess, Pool, execute
from boundprop.runs.jobs import Job
from boundprop.runs.models import fit, open_model
from boundprop.runs.study import Study

Row = dict[str, Any]


def normalisation(args: argparse.Namespace) -> list[list[float] | None]:
    """The mean and the standard deviation, whether commas or spaces part their numbers."""
    return [given and [x for part in given for x in part] for given in (args.mean, args.std)]


def open_study(args: argparse.Namespace, spec: spec_file.SpecFile | None = None) -> Study:
    mean, std = normalisation(args)
    if spec is None and files.kind(args.spec) == ".vnnlib":
        if args.images is not None:
            raise SpecError(f"{args.spec} states its own inputs: leave out --images")
        query, model = read_vnnlib(args.spec), open_model(args.network)
        shape = args.shape or (None if isinstance(model, Path) else query.images.shape[1:])
        return Study(load(model, shape), query, None, mean=mean, std=std)
    if spec is None and files.kind(args.spec) != ".toml":
        raise FormatError(f"a specification is a .toml or .vnnlib file, not {args.spec}")
    spec = spec or spec_file.read(args.spec)
    read = image_reader(args)
    network, images = fit(open_model(args.network), read, args.shape)
    study = Study(network, spec, images, args.limit, mean, std)
    if not study.labelled and spec.property.ranks:
        print("boundprop: no labels, so each image keeps the model's own class", file=sys.stderr)
    return study


def image_reader(args: argparse.Namespace) -> Callable[[Any], Images]:
    """From the shape of one image, or None, to the data set that the options name."""
    if args.images is None:
        raise SpecError("name the images with --images")
    labels = int(args.labels) if (args.labels or "").isdecimal() else args.labels
    return partial(Images, args.images, labels, _class_names(args.classes), channels=args.channels)


def _class_names(given: str | None) -> list[str]:
    if given is None or "," in given:
        return [name.strip() for name in given.split(",")] if given else []
    with files.reading(Path(given)):
        return [name.strip() for name in Path(given).read_text("utf-8-sig").strip().splitlines()]


@contextmanager
def open_pool(args: argparse.Namespace) -> Iterator[Pool]:
    if args.workers is None and args.scheduler is None:
        yield InProcess()
        return
    from boundprop.runs.cluster import cluster

    with cluster(args.workers, args.scheduler) as pool:
        yield pool


def with_progress(
    args: argparse.Namespace,
    job: Job,
    study: Study,
    pool: Pool,
    output: Path | None,
    seen: Callable[[Record], None],
    chosen: Collection[int] | None = None,
) -> None:
    total, counts = study.count if chosen is None else len(chosen), Counter[str]()
    bar = tqdm(desc=job.command, total=total, unit="image", leave=False, disable=args.quiet or None)

    def count(record: Record) -> None:
        seen(record)
        counts[str(record["status"])] += 1
        bar.set_postfix_str(", ".join(f"{n} {name}" for name, n in counts.items()), refresh=False)
        bar.update()

    with bar:
        try:
            execute(job, study, output, count, pool, chosen)
        except KeyboardInterrupt:
            if output is not None:
                bar.write(
                    f"Finished results are in {output}. The same command resumes.", sys.stderr
                )
            raise


def run_job(
    args: argparse.Namespace, command: str, study: Study, question: Row, effort: Row
) -> list[Row]:
    """Do one command, write its files, print its counts, and give a flat row for each image."""
    if args.output is not None and files.kind(args.output) == ".csv":
        raise SpecError(f"--output writes JSON Lines: for {args.output}, use --csv")
    if args.csv is not None:
        used = ("spec", "network", "images", "labels", "classes", "output")
        writable(args.csv, *map(vars(args).get, used))
    job, rows = Job(command, study.subject, question, effort, args.device), list[Row]()
    with open_pool(args) as pool:
        with_progress(args, job, study, pool, args.output, lambda x: rows.append(records.row(x)))
    if args.csv is not None:
        records.write_csv(rows, args.csv)
    print(_summary(rows))
    return rows


def _summary(rows: list[Row]) -> str:
    results = Results(
        Result(Status(row["status"]), 0.0, None, "", row["seconds"], row["misclassified"])
        for row in rows
    )
    reasons = Counter(
        row["reason"] for row in rows if row["status"] == "unknown" and "reason" in row
    )
    return "\n".join(
        [repr(results), *(f"{n} unknown: {reason}" for reason, n in reasons.most_common())]
    )


def exit_code(rows: list[Row]) -> int:
    statuses = {row["status"] for row in rows}
    if "falsified" in statuses:
        return cli.FALSIFIED
    return cli.UNKNOWN if "unknown" in statuses else cli.VERIFIED
