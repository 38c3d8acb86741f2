"""`boundprop report`: from a model and images to one HTML page."""

import argparse
from pathlib import Path
from typing import Any

from boundprop.cli import options, radius
from boundprop.errors import SpecError


def register(commands: Any) -> None:
    parser = options.command(commands, "report", "verify, and write a self-contained HTML report")
    parser.epilog = "The runs are kept in a folder beside the page, so the same command resumes."
    options.add_timeout(parser, 30)
    options.add_guarantee(parser)
    add = parser.add_argument
    add("--output", type=Path, default=Path("report.html"), metavar="FILE.html", help="the page")
    add("--results", type=Path, metavar="FILE.jsonl", help="verdicts to reuse and complete")
    for name, default in (("radius", 25), ("spectrum", 5)):
        explained = f"images for the {name} figure, or 0 for none (default: {default})"
        add(f"--{name}-images", type=options.count, default=default, metavar="N", help=explained)
    explained = "seconds for each image and factor in those two figures (default: 0.25)"
    add("--radius-timeout", type=options.positive_number, default=0.25, metavar="S", help=explained)
    radius.add_frequencies(parser, 3)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.spec.suffix.lower() != ".toml":
        raise SpecError(
            f"SPEC must be a .toml file, not {args.spec}. Earlier verdicts go in --results"
        )
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise SpecError(f"--output must end in .html, not {args.output}")

    from boundprop.cli import session
    from boundprop.io import spec_file
    from boundprop.io.atomic import writable
    from boundprop.reports.page import model_facts
    from boundprop.results import Results
    from boundprop.runs.dossier import Dossier

    spec = spec_file.read(args.spec)
    study = session.open_study(args, spec)
    writable(args.output, args.results)
    assert study.images is not None
    facts = model_facts(args.network, study.network_digest)
    if args.mean or args.std:
        mean, std = session.normalisation(args)
        facts["Normalisation"] = f"mean {mean or 0}, standard deviation {std or 1}"
    facts |= {
        "Images": f"{study.count} of shape {study.images.shape}, from {args.images}",
        "Labels": "the data set's" if study.labelled else "none given: the model's own classes",
        "SHA-256 of the images and labels": study.data_digest(study.count),
        "Time limit": f"{args.timeout:g} s for each image",
    }
    with session.open_pool(args) as pool:
        dossier = Dossier(
            study,
            args.output.with_name(f"{args.output.stem}-results"),
            lambda job, *rest: session.with_progress(args, job, study, pool, *rest),
            args.guarantee,
            args.device,
        )
        page = dossier.verdicts(
            args.timeout,
            args.results,
            facts=facts,
            specification=args.spec.read_text("utf-8-sig").strip(),
            description=spec.description,
            classes=study.images.classes,
        )
        print(Results(page.results), flush=True)
        if args.radius_images:
            page = dossier.with_radii(page, args.radius_images, args.radius_timeout)
        if args.spectrum_images:
            settings = args.radius_timeout, args.frequencies, radius.SPECTRUM_EPS
            page = dossier.with_spectrum(page, args.spectrum_images, *settings)
    page.write(args.output)
    print(f"\nThe report is in {args.output}")
    return 0
