"""VNN-COMP 2021 as a suite. `vnncomp.py` does the work, and has more options of its own."""

from dataclasses import asdict

from harness import Data
from meters import peak_megabytes
from suites import Row, every, suite
from vnncomp import FAILURES, instances, runs, summary

# Each benchmark's timeout, and how many instances should be settled within it.
ROWS = {
    "test": (60, 5),
    "acasxu": (116, 186),
    "verivital": (60, 58),
    "mnistfc": (60, 60),
    "oval21": (60, 10),
}


@suite(every(benchmark=ROWS))
def vnncomp(data: Data, benchmark: str) -> Row:
    """VNN-COMP 2021 in process. Times include reading both files."""
    (timeout, target), root = ROWS[benchmark], data.root / "vnncomp2021"
    options = data.options(timeout) | {"device": data.device}
    chosen = list(instances(root / benchmark, timeout := options.pop("timeout")))[: data.limit]
    done = list(runs(chosen, root, options))
    row = {"timeout": timeout, "target": target, **summary(done), "peak MB": peak_megabytes()}
    row["results"] = [*map(asdict, done)]
    failed = [f"{x.network} {x.property}" for x in done if x.outcome() in FAILURES]
    return row | ({"failure": ", ".join(failed)} if failed else {})
