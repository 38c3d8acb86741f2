"""Run benchmarks of VNN-COMP in process, and compare the verdicts with the published ones.

    python benchmarks/vnncomp.py --data DATA --benchmark acasxu --output acasxu.json

DATA/vnncomp2021 has a folder for each benchmark, with `instances.csv` (network, property, timeout)
and `expected.csv` (network, property, verdict). An instance's time covers reading both files and
`verify`. The exit code is 1 after an error, or an unsat where sat was expected. A sat where unsat
was expected has been replayed in onnxruntime, so it is counted apart, as overturned.
"""

import argparse
import csv
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import boundprop as bp

WORDS = {"verified": "unsat", "falsified": "sat", "unknown": "unknown"}
FAILURES = ("wrong", "error")
OUTCOMES = (*WORDS.values(), "overturned", *FAILURES)


@dataclass
class Instance:
    benchmark: str
    network: str
    property: str
    timeout: float
    expected: str
    verdict: str = "error"
    seconds: float = 0.0
    boxes: int = 0
    reason: str = ""

    def outcome(self) -> str:
        """The verdict, unless it contradicts the expected one."""
        clashes = {("sat", "unsat"): "wrong", ("unsat", "sat"): "overturned"}
        return clashes.get((self.expected, self.verdict), self.verdict)


def instances(folder: Path, timeout: float) -> Iterator[Instance]:
    with (folder / "expected.csv").open(newline="") as file:
        expected = {(r["network"], r["property"]): r["verdict"] for r in csv.DictReader(file)}
    with (folder / "instances.csv").open(newline="") as file:
        for network, query, allowed in filter(None, csv.reader(file)):
            limit = min(float(allowed), timeout)
            yield Instance(folder.name, network, query, limit, expected[network, query])


def run(instance: Instance, folder: Path, options: dict[str, Any]) -> None:
    start = time.perf_counter()
    try:
        spec = bp.read_vnnlib(folder / instance.property)
        network = bp.load(folder / instance.network, spec.images.shape[1:])
        timeout = max(instance.timeout - (time.perf_counter() - start), 1e-3)
        (result,) = bp.verify(network, spec, timeout=timeout, **options)
        instance.verdict = WORDS[result.status]
        instance.boxes, instance.reason = result.boxes, result.reason
    except bp.BoundpropError as error:
        instance.reason = str(error)
    instance.seconds = time.perf_counter() - start


def runs(chosen: list[Instance], root: Path, options: dict[str, Any]) -> Iterator[Instance]:
    """Each instance as it finishes, after one short run that loads the libraries."""
    for first in chosen[:1]:
        run(replace(first, timeout=0.01), root / first.benchmark, options)
    for count, instance in enumerate(chosen, 1):
        run(instance, root / instance.benchmark, options)
        print(
            f"{count}/{len(chosen)} {instance.network} {instance.property}: {instance.outcome()} "
            f"(expected {instance.expected}), {instance.seconds:.3f} s, {instance.reason}",
            file=sys.stderr,
        )
        yield instance


def summary(group: list[Instance]) -> dict[str, float]:
    """Times are over all the instances, settled or not."""
    outcomes, seconds = [x.outcome() for x in group], [x.seconds for x in group]
    return {
        "instances": len(group),
        **{word: outcomes.count(word) for word in OUTCOMES},
        "mean s": statistics.fmean(seconds),
        "median s": statistics.median(seconds),
        "95% s": float(np.percentile(seconds, 95)),
        "max s": max(seconds),
    }


def table(done: list[Instance]) -> str:
    lines = []
    for name in dict.fromkeys(instance.benchmark for instance in done):
        row = summary([instance for instance in done if instance.benchmark == name])
        lines = lines or [("benchmark", *row)]
        lines.append((name, *(round(value, 3) for value in row.values())))
    return "\n".join(f"{name:<12}" + "".join(f"{x:>11}" for x in rest) for name, *rest in lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--benchmark", nargs="+", action="extend", help="by default, all")
    parser.add_argument("--limit", type=int, help="instances of each benchmark")
    parser.add_argument("--timeout", type=float, default=math.inf, help="caps each one's own")
    parser.add_argument("--no-attack", action="store_true")
    parser.add_argument("--only-sat", action="store_true", help="those expected to be sat")
    parser.add_argument("--device")
    parser.add_argument("--guarantee", choices=("real", "float32"), default="real")
    parser.add_argument("--output", type=Path, help="JSON, rewritten after each instance")
    args = parser.parse_args(arguments)

    root = args.data / "vnncomp2021"
    known = sorted(path.parent.name for path in root.glob("*/instances.csv"))
    if not known or not set(args.benchmark or ()) <= set(known):
        parser.error(f"the benchmarks in {root} are: {', '.join(known) or 'none'}")
    chosen = []
    for name in args.benchmark or known:
        listed = instances(root / name, args.timeout)
        chosen += [x for x in listed if x.expected == "sat" or not args.only_sat][: args.limit]

    options = {"attack": not args.no_attack, "device": args.device, "guarantee": args.guarantee}
    for count, _ in enumerate(runs(chosen, root, options), 1):
        if args.output:
            report = options | {"instances": [*map(asdict, chosen[:count])]}
            args.output.write_text(json.dumps(report, indent=1))
    print(table(chosen))
    return int(any(instance.outcome() in FAILURES for instance in chosen))


if __name__ == "__main__":
    sys.exit(main())
