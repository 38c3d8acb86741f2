"""The `boundprop` command: argument parsing and printing only.

A subcommand is a module named in `COMMANDS`. Its `register(commands)` adds a parser whose default
`run` takes the arguments and returns the exit code. It imports torch only inside `run`.
"""

import argparse
import atexit
import gc
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from boundprop import __version__
from boundprop.errors import BoundpropError

COMMANDS = (
    "demo",
    "verify",
    "radius",
    "report",
    "export",
    "train",
)

VERIFIED, FALSIFIED, ERROR, UNKNOWN, INTERRUPTED = 0, 1, 2, 3, 130
EXIT_CODES = (
    f"exit codes: {VERIFIED} every input verified, {FALSIFIED} some falsified, "
    f"{UNKNOWN} some unknown and none falsified, {ERROR} error, {INTERRUPTED} interrupted"
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="boundprop",
        description="Prove that an image model withstands light, blur, style and camera motion.",
        epilog=EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"boundprop {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        import_module(f"{__name__}.{name}").register(commands)
    return dispatch(parser, arguments)


def dispatch(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Run the subcommand, and turn whatever stops it into a message and an exit code."""
    args = parser.parse_args(arguments)
    # Otherwise Python searches all of torch's objects for cycles, several times, as it exits.
    atexit.register(gc.freeze)
    try:
        return args.run(args)
    except (BoundpropError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception:
        # Left to Python, a bug would exit with 1 and read as a counterexample.
        traceback.print_exc()
    return ERROR
