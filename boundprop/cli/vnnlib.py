"""`boundprop-vnnlib`: the solver interface of the VNN-LIB standard, and VNN-COMP's result file.

Every verdict exits with 0, since callers read it from the output. torch loads only when needed.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from boundprop import __version__
from boundprop.cli import dispatch
from boundprop.errors import SpecError

if TYPE_CHECKING:
    from boundprop.io.vnnlib.declarations import Declared
    from boundprop.io.vnnlib.formula import Exact


_NEWEST_OPSET = 28
# The importer knows these for constants, or as part of an activation, but cannot bound them alone.
_PARTIAL = (
    "Cast CastLike Ceil Equal Erf Exp Floor Greater Less Log Mod Not Pow Range Reciprocal "
    "ReduceProd Sqrt Where"
)


def _opsets() -> list[object]:
    from boundprop.io.models.onnx_file import OLDEST_OPSET

    return [OLDEST_OPSET, _NEWEST_OPSET]


def _operators() -> list[object]:
    from boundprop.io.models.onnx_graph import OPERATORS

    return [*sorted(OPERATORS.keys() - _PARTIAL.split())]


CAPABILITIES: dict[str, Callable[[], list[object]]] = {
    "--onnx-opset-versions": _opsets,
    "--onnx-element-types": lambda: ["float32", "real"],
    "--onnx-operators": _operators,
    "--vnnlib-versions": lambda: ["1.0", "2.0"],
    "--hidden-node-theories": lambda: ["NH"],
    "--multiple-input-output-theories": lambda: ["SIO"],
    "--multiple-network-theories": lambda: ["SNET"],
    "--multiple-node-comparison-theories": lambda: ["SNC", "MNC"],
    "--arithmetic-complexity-theories": lambda: ["BND", "OUTC", "LIN"],
    "--optimised-disjunctive-reasoning": lambda: ["true"],
    "--serialise-assignments": lambda: ["true"],
}


class Answer(NamedTuple):
    """A verdict in the standard's words. A "sat" has the values of the input and the output."""

    word: str
    tensors: Sequence["Declared"] = ()
    values: Sequence[Sequence["Exact"]] = ()
    named: bool = False


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch(_parser(), arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="boundprop-vnnlib", description="A VNN-LIB solver.")
    parser.add_argument("--name", action="version", version="boundprop", help="print the name")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    verify = commands.add_parser("verify", help="print sat, unsat, unknown or timed-out")
    verify.add_argument("query", type=Path)
    verify.add_argument("--network", action="append", required=True, metavar="NAME=FILE")
    verify.add_argument(
        "--serialise-assignments", type=Path, metavar="FOLDER", help="write TensorProto files there"
    )
    verify.set_defaults(run=_verify)

    compete = commands.add_parser("compete", help="write VNN-COMP's result file")
    for name in ("network", "query", "results"):
        compete.add_argument(name, type=Path)
    compete.set_defaults(run=_compete)
    for command in (verify, compete):
        command.add_argument("--timeout", type=_seconds, default=math.inf, metavar="SECONDS")
        command.add_argument("--device", help="such as cuda")

    supports = commands.add_parser("supports", help="print one capability")
    group = supports.add_mutually_exclusive_group(required=True)
    for flag, report in CAPABILITIES.items():
        group.add_argument(flag, dest="report", action="store_const", const=report)
    supports.set_defaults(run=_supports)
    return parser


def _supports(args: argparse.Namespace) -> int:
    print(*args.report(), sep="\n")
    return 0


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _verify(args: argparse.Namespace) -> int:
    name, _, file = args.network[0].partition("=")
    if len(args.network) > 1 or not file:
        raise SpecError(f"give one --network NAME=FILE, not {' and '.join(args.network)}")
    answer = _solve(args, Path(file), name)
    if args.serialise_assignments and answer.values:
        _serialise(answer, args.serialise_assignments)
    print(answer.word)
    if not args.serialise_assignments and answer.values:
        from boundprop.io.vnnlib.writer import standard_assignment

        print(standard_assignment(answer.tensors, answer.values))
    return 0


def _serialise(answer: Answer, folder: Path) -> None:
    import numpy as np
    from onnx import numpy_helper, save_tensor

    folder.mkdir(parents=True, exist_ok=True)
    for tensor, values in zip(answer.tensors, answer.values, strict=True):
        array = np.array(values, "float64" if tensor.element == "real" else tensor.element)
        proto = numpy_helper.from_array(array.reshape(tensor.shape), tensor.name)
        save_tensor(proto, folder / f"{tensor.name}.pb")


def _compete(args: argparse.Namespace) -> int:
    """The file says "timeout" from the start, in case the run is killed."""
    args.results.write_text("timeout\n")
    try:
        answer = _solve(args, args.network, None)
    except Exception:
        args.results.write_text("error\n")
        raise
    from boundprop.io.vnnlib import writer

    lines = ["timeout" if answer.word == "timed-out" else answer.word]
    if answer.values:
        written = writer.standard_assignment if answer.named else writer.competition_assignment
        lines.append(written(answer.tensors, answer.values))
    args.results.write_text("\n".join([*lines, ""]))
    return 0


def _solve(args: argparse.Namespace, file: Path, name: str | None) -> Answer:
    """The timeout covers loading too, and keeps a little back for the answer and the exit."""
    deadline = time.perf_counter() + args.timeout - min(args.timeout / 10, 1.0)
    from boundprop import load, verify
    from boundprop.io.vnnlib import EmptyQuery, Query, read_vnnlib

    try:
        spec = read_vnnlib(args.query)
    except EmptyQuery as error:
        file.stat()
        print(error, file=sys.stderr)
        return Answer("unsat")
    query = spec.property
    assert isinstance(query, Query)
    if name is not None and query.network not in (None, name):
        raise SpecError(f"the query's network is {query.network!r}, not {name!r}")
    network = load(file, spec.images.shape[1:])
    if (seconds := deadline - time.perf_counter()) <= 0:
        return Answer("timed-out")

    (result,) = verify(network, spec, timeout=seconds, device=args.device)
    if found := result.counterexample:
        values = query.assignment(found.input, found.output)
        return Answer("sat", (query.input, query.output), values, query.network is not None)
    if result.status == "verified":
        return Answer("unsat")
    print(result.reason, file=sys.stderr)
    return Answer("timed-out" if time.perf_counter() >= deadline else "unknown")
