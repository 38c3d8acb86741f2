"""The options that `verify`, `attack`, `radius`, `spectrum` and `report` share."""

import argparse
import math
from pathlib import Path
from typing import Any

from boundprop.cli import EXIT_CODES


def number(text: str) -> float:
    """A finite number, or a fraction such as 8/255."""
    above, _, below = text.partition("/")
    divisor = float(below or 1)
    if not divisor or not math.isfinite(value := float(above) / divisor):
        raise ValueError
    return value


def positive_number(text: str) -> float:
    if (value := number(text)) <= 0:
        raise ValueError
    return value


def count(text: str) -> int:
    if (value := int(text)) < 0:
        raise ValueError
    return value


def positive_count(text: str) -> int:
    if (value := count(text)) == 0:
        raise ValueError
    return value


def numbers(text: str) -> list[float]:
    return [number(part) for part in text.strip(",").split(",")]


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(positive_count, text.lower().replace("x", ",").split(",")))


def command(
    commands: Any, name: str, summary: str, spec: str | None = ".toml"
) -> argparse.ArgumentParser:
    """A parser for a command that takes a model, images, and a `spec` of those suffixes."""
    parser = commands.add_parser(name, help=summary, description=summary, epilog=EXIT_CODES)
    if spec:
        parser.add_argument("spec", metavar="SPEC", type=Path, help=f"a {spec} file")

    add = parser.add_argument_group("the model").add_argument
    add("--network", required=True, metavar="FILE", help="an ONNX file, or package.module:factory")
    for option, does in (("--mean", "subtracted from"), ("--std", "divided into")):
        explained = f"{does} the perturbed image: one number, or one for each channel"
        add(option, type=numbers, nargs="+", metavar="X", help=explained)

    add_images(parser)

    group = parser.add_argument_group("where the work is done")
    group.add_argument("--device", help="such as cuda; by default the CPU, or a worker's own GPU")
    add = group.add_mutually_exclusive_group().add_argument
    add("--workers", type=positive_count, metavar="N", help="Dask workers on this machine")
    add("--scheduler", metavar="ADDRESS", help="the scheduler of a Dask cluster")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    return parser


def add_images(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the images").add_argument
    add("--images", type=Path, metavar="PATH", help="a folder, a picture, .npz, .npy, IDX or CSV")
    add("--labels", metavar="FILE", help="a file of labels, or one class's number for all")
    add("--classes", metavar="NAMES", help="the classes in order: a file of lines, or a,b,c")
    add("--limit", type=positive_count, metavar="N", help="use only the first N images")
    add("--shape", type=shape, metavar="C,H,W", help="one image's shape, if it is in doubt")
    add(
        "--channels", choices=("first", "last"), help="where the file has them, if that is in doubt"
    )


def add_timeout(parser: argparse.ArgumentParser, default: float, unit: str = "image") -> None:
    explained = f"seconds of work for each {unit} (default: {default:g})"
    parser.add_argument(
        "--timeout", type=positive_number, default=default, metavar="S", help=explained
    )


def add_outputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE.jsonl", help="a line for each image; a rerun resumes")
    add("--csv", type=Path, metavar="FILE.csv", help="a row for each image, for a spreadsheet")


def add_guarantee(parser: argparse.ArgumentParser) -> None:
    explained = "prove the real-valued network (default), or its execution in float32 as well"
    parser.add_argument("--guarantee", choices=("real", "float32"), default="real", help=explained)
