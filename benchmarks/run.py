"""Time bounds and verdicts for each image, and write Markdown tables and JSON.

python benchmarks/run.py --data DIR geometry fourier --output results.json
"""

import argparse
import json
import platform
import sys
from pathlib import Path

import bounds
import frequency
import geometry
import torch
from harness import Data, Row, table

import boundprop as bp

# A suite yields one function for each row, to be called before it yields the next.
SUITES = {
    suite.__name__: suite
    for suite in (
        *(bounds.pixels, bounds.fields),
        *(geometry.geometry, geometry.poster, geometry.many),
        *(frequency.fourier, frequency.amplitude, frequency.cosine),
        *(frequency.coefficients, frequency.mix, frequency.memory),
    )
}


def main() -> None:
    listing = "\n".join(f"  {name:<14}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("suites", nargs="+", choices=SUITES, metavar="SUITE")
    parser.add_argument("--data", type=Path, required=True, help="holds networks/ and images/")
    parser.add_argument("--images", type=int, help="at most this many for each row")
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows, counted from 0")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--guarantee", choices=("real", "float32"), default="real")
    parser.add_argument("--timeout", type=float, default=30.0, help="caps each row's own")
    parser.add_argument("--output", type=Path, help="JSON, rewritten after each row")
    args = parser.parse_args()

    tables: dict[str, list[Row]] = {name: [] for name in args.suites}
    setting = {
        "boundprop": bp.__version__,
        "torch": torch.__version__,
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "device": args.device,
        "guarantee": args.guarantee,
    }
    data = Data(args.data, args.images, args.device, args.guarantee, args.timeout)
    for name, rows in tables.items():
        for k, measure in enumerate(SUITES[name](data)):
            if args.rows is None or k in args.rows:
                rows.append(measure())
                print(table(rows).splitlines()[-1], file=sys.stderr)
                if args.output:
                    args.output.write_text(json.dumps({**setting, "tables": tables}, indent=1))
        print(f"\n## {name}\n\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()
