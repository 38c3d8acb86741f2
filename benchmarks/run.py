"""Time bounds and verdicts for each image, and write Markdown tables and JSON. It needs Linux.

    python benchmarks/run.py --data DIR targets --output results.json
    python benchmarks/run.py --data DIR sweep --where images=1000 interface=api source=onnx

A row that fails is shown with its cause, the run goes on, and the exit code is 1.
"""

import argparse
import json
import platform
import sys
import traceback
from pathlib import Path

import bounds
import competition
import frequency
import geometry
import growth
import interfaces
import sweep
import torch
from harness import Data
from meters import forget_peak, peak_megabytes
from suites import Row, Suite, table

import boundprop as bp

SUITES = {
    name: value
    for module in (geometry, frequency, bounds, competition, sweep, interfaces, growth)
    for name, value in vars(module).items()
    if isinstance(value, Suite)
}
GROUPS = {
    "peer": ["pixels", "single", "fields", "training"],
    "targets": ["geometry", "fourier", "hard", "pixels", "single", "fields", "training", "vnncomp"],
}


def command_line() -> argparse.ArgumentParser:
    about = {name: suite.measure.__doc__ for name, suite in SUITES.items()}
    about |= {name: f"A group: {', '.join(members)}." for name, members in GROUPS.items()}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<14}{text}" for name, text in about.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="+", choices=about, metavar="SUITE")
    add("--data", type=Path, required=True, help="holds networks/, images/ and vnncomp2021/")
    add("--images", type=int, help="at most this many images, or instances, for each row")
    add("--rows", type=int, nargs="+", help="only these rows, counted from 0")
    add("--where", nargs="+", default=[], metavar="COLUMN=A,B", help="only rows with these values")
    add("--device", default=Data.device)
    add("--guarantee", choices=("real", "float32"), default=Data.guarantee)
    add("--timeout", type=float, default=Data.timeout, help="caps each row's own")
    add("--repeats", type=int, default=Data.repeats, help="turns, where the best time counts")
    add("--budget", type=float, default=Data.budget, help="seconds for each cell of the sweep")
    add("--output", type=Path, help="JSON, rewritten after each row")
    return parser


def chosen(cases: list[Row], rows: list[int] | None, where: list[str]) -> list[Row]:
    cases = [case for k, case in enumerate(cases) if rows is None or k in rows]
    for column, _, values in (condition.partition("=") for condition in where):
        cases = [case for case in cases if str(case.get(column)) in values.split(",")]
    return cases


def measured(suite: Suite, data: Data, case: Row) -> Row:
    """A row's peak includes "start MB": the libraries, and whatever earlier rows left behind."""
    forget_peak()
    start = {"start MB": peak_megabytes()}
    try:
        return case | suite.measure(data, **case) | start
    except Exception as error:
        traceback.print_exc()
        return case | {"failure": f"{type(error).__name__}: {error}"}


def main(arguments: list[str] | None = None) -> int:
    parser = command_line()
    args = parser.parse_args(arguments)
    names = [name for word in args.suites for name in GROUPS.get(word, [word])]
    plan = {name: chosen(SUITES[name].cases, args.rows, args.where) for name in names}
    if not any(plan.values()):
        parser.error("--rows and --where leave no row")
    limits = args.timeout, args.repeats, args.budget
    data = Data(args.data, args.images, args.device, args.guarantee, *limits)

    tables: dict[str, list[Row]] = {name: [] for name, cases in plan.items() if cases}
    report = {
        "boundprop": bp.__version__,
        "torch": torch.__version__,
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "options": {key: str(value) for key, value in vars(args).items()},
        "tables": tables,
    }
    for name, rows in tables.items():
        for case in plan[name]:
            rows.append(measured(SUITES[name], data, case))
            progress = f"{name} {len(rows)}/{len(plan[name])}"
            print(progress, table(rows[-1:]).splitlines()[-1], file=sys.stderr)
            if args.output:
                args.output.write_text(json.dumps(report, indent=1))
        print(f"\n## {name}\n\n{table(SUITES[name].arrange(rows))}", flush=True)
    return int(any("failure" in row for rows in tables.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
