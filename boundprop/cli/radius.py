"""`boundprop radius` and `boundprop spectrum`."""

import argparse
import math
import statistics
from collections.abc import Iterable
from typing import Any

import boundprop as bp
from boundprop.cli import options
from boundprop.errors import SpecError

LARGEST, PRECISION, TIMEOUT = 8.0, 0.05, 2.0
SPECTRUM_EPS, SPECTRUM_PRECISION, SPECTRUM_TIMEOUT = 16 / 255, 0.1, 0.5


def register(commands: Any) -> None:
    summary = "find by what factor the specification can grow before it breaks"
    parser = options.command(commands, "radius", summary)
    _add_search(parser, PRECISION, TIMEOUT)
    parser.set_defaults(run=radius)

    summary = "find how strong a wave of each frequency can be"
    parser = options.command(commands, "spectrum", summary, spec=None)
    _add_search(parser, SPECTRUM_PRECISION, SPECTRUM_TIMEOUT)
    add_frequencies(parser, 4)
    explained = "the strength to start from, and that a verdict refers to (default: 16/255)"
    parser.add_argument(
        "--pixel-eps",
        type=options.positive_number,
        default=SPECTRUM_EPS,
        metavar="E",
        help=explained,
    )
    parser.set_defaults(run=spectrum)


def add_frequencies(parser: argparse.ArgumentParser, default: int) -> None:
    explained = f"the spectrum covers each frequency of lowpass(R) (default: {default})"
    parser.add_argument(
        "--frequencies", type=options.positive_count, default=default, metavar="R", help=explained
    )


def _add_search(parser: argparse.ArgumentParser, precision: float, timeout: float) -> None:
    options.add_timeout(parser, timeout, "image and factor")
    options.add_outputs(parser)
    options.add_guarantee(parser)
    for option, default, explained in (
        ("--largest", LARGEST, "the largest factor to try"),
        ("--precision", precision, "stop when a bracket is this share of its upper end"),
    ):
        explained = f"{explained} (default: {default:g})"
        parser.add_argument(
            option, type=options.positive_number, default=default, metavar="X", help=explained
        )


def _settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    effort = {"timeout": args.timeout, "largest": args.largest, "precision": args.precision}
    return {"guarantee": args.guarantee}, effort


def _known(values: Iterable[float | None]) -> list[float]:
    return [math.inf if value is None else value for value in values]


def radius(args: argparse.Namespace) -> int:
    from boundprop.cli import session

    study = session.open_study(args)
    if study.images is None:
        raise SpecError("a radius needs a .toml specification and images")
    rows = session.run_job(args, "radius", study, *_settings(args))
    if correct := [row for row in rows if not row["misclassified"]]:
        print(f"\n{'factor':<14}{'least':>7}{'median':>11}{'greatest':>11}")
        for end in ("proved", "broken"):
            factors = _known(row[end] for row in correct)
            middle = statistics.median_low(factors)
            print(f"{end:<14}{min(factors):>7.3g}{middle:>11.3g}{max(factors):>11.3g}")
    return session.exit_code(rows)


def spectrum(args: argparse.Namespace) -> int:
    from boundprop.cli import session
    from boundprop.io.spec_file import SpecFile

    study = session.open_study(args, SpecFile((bp.Fourier(bp.lowpass(1), eps=0),)))
    question, effort = _settings(args)
    question |= {"bands": args.frequencies, "pixel_eps": args.pixel_eps}
    rows = session.run_job(args, "spectrum", study, question, effort)
    if correct := [row for row in rows if not row["misclassified"]]:
        print(f"\n{'frequency':<14}{'proved':>7}{'broken':>11}   medians, in 255ths")
        for band, frequency in enumerate(correct[0]["frequencies"]):
            ends = (_known(row[end][band] for row in correct) for end in ("proved", "broken"))
            proved, broken = (255 * statistics.median_low(values) for values in ends)
            print(f"{tuple(frequency)!s:<14}{proved:>7.1f}{broken:>11.1f}")
    return session.exit_code(rows)
