"""`boundprop export`: a file of results, finished or not, as CSV."""

import argparse
from pathlib import Path
from typing import Any

from boundprop.io.atomic import writable


def register(commands: Any) -> None:
    summary = "write a file of results as CSV"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("results", type=Path, metavar="RESULTS.jsonl")
    parser.add_argument("--csv", type=Path, required=True, metavar="FILE.csv")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from boundprop.io import records

    writable(args.csv, args.results)
    records.write_csv(records.rows(args.results), args.csv)
    return 0
