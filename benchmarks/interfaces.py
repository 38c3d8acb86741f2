"""What the command line costs: `--help`, and a run over many images against the same in the API.

    python benchmarks/interfaces.py --data FOLDER

FOLDER holds images/mnist_test.npz and the network. Start-up is left out of both runs: they take
turns in one warm process. The command's time includes loading the model, reading and checking the
images, and writing the results.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import boundprop as bp
from boundprop import cli

SPEC = Path(__file__).parents[1] / "specs" / "deepg" / "mnist-rotate.toml"


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--network", default="mnist_cgt_rotate")
    parser.add_argument("--spec", type=Path, default=SPEC)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model, data = args.data / f"networks/{args.network}.onnx", args.data / "images/mnist_test.npz"
    net, (images, labels) = bp.load(model), bp.read_images(data, limit=args.images)
    verdicts: dict[str, list[str]] = {}

    def ask_for_help() -> None:
        subprocess.check_output([sys.executable, "-m", "boundprop", "--help"])

    def through_the_api(count: int = args.images) -> None:
        results = bp.verify(net, bp.read_spec(args.spec, images[:count], labels[:count]))
        verdicts["api"] = [result.status for result in results]

    def through_the_command(count: int = args.images) -> None:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            output = Path(folder, "results.jsonl")
            files = ["--network", model, "--images", data, "--output", output]
            cli.main(list(map(str, ["verify", args.spec, *files, "--limit", count, "--quiet"])))
            lines = output.read_text().splitlines()
        verdicts["command"] = [json.loads(line)["status"] for line in lines]

    print(f"--help        {min(seconds(ask_for_help) for _ in range(10)):7.3f} s, best of 10")
    through_the_api(20)
    through_the_command(20)
    turns = [(seconds(through_the_api), seconds(through_the_command)) for _ in range(args.repeats)]
    api, command = map(min, zip(*turns, strict=True))
    print(f"API           {api:7.3f} s for {len(images)} images, best of {args.repeats}")
    print(f"command line  {command:7.3f} s, {command / api - 1:+.1%}")
    print(f"the same verdicts: {verdicts['api'] == verdicts['command']}")


if __name__ == "__main__":
    main()
