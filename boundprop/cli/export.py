"""`boundprop export`: a file of results, finished or not, as CSV."""

import argparse
from pathlib import Path
from typing import Any

from boundprop.errors import FormatError


def register(commands: Any) -> None:
    summary = "write a file of results as CSV"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("results", type=Path, metavar="RESULTS.jsonl")
    parser.add_argument("--csv", type=Path, required=True, metavar="FILE.csv")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from boundprop.io import records

    if args.csv.resolve() == args.results.resolve():
        raise FormatError(f"{args.csv} holds the results: name another file")
    records.write_csv(records.rows(args.results), args.csv)
    return 0
