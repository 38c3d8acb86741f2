"""`boundprop train`: train a module for a specification, and export it."""

import argparse
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boundprop as bp
from boundprop.cli import options
from boundprop.errors import FormatError, ModelError

if TYPE_CHECKING:
    from boundprop.io.spec_file import SpecFile
    from boundprop.training import Loss

LOSSES = ("standard", "augmented", "adversarial", "certified")
DOMAINS = {"interval": None, "crown-ibp": "interval", "forward-backward": "forward", "pair": "pair"}


def weighted_loss(text: str) -> tuple[str, float]:
    name, _, weight = text.partition("=")
    if name not in LOSSES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(LOSSES)}")
    return name, options.positive_number(weight or "1")


def register(commands: Any) -> None:
    summary = "train a network so that it verifies"
    parser = commands.add_parser("train", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("spec", metavar="SPEC", type=Path, help="a .toml file")
    add("--network", required=True, metavar="FACTORY", help="package.module:factory")
    add("--output", required=True, type=Path, metavar="FILE", help="a .onnx or .safetensors file")
    add("--device", default="cpu", help="such as cuda")
    add("--quiet", action="store_true", help="show no progress")
    options.add_images(parser)

    add = parser.add_argument_group("the loss").add_argument
    explained = f"{', '.join(LOSSES)} (the default). Several add up"
    add("--loss", type=weighted_loss, action="append", metavar="NAME[=WEIGHT]", help=explained)
    add("--augment", type=Path, metavar="SPEC", help="first move each image at random in this set")
    add("--domain", choices=DOMAINS, default="interval", help="the certified loss's bound")
    explained = "bound only a copy of the set that is this much smaller (default: 1)"
    add("--share", type=options.positive_number, default=1.0, metavar="X", help=explained)
    add("--around", choices=("sample", "attack"), default="sample", help="where that copy lies")
    explained = "the weight of the regularisers while the radius grows (default: 0)"
    add("--warm-up", type=options.number, default=0.0, metavar="X", help=explained)

    add = parser.add_argument_group("the loop").add_argument
    add("--epochs", type=options.positive_count, required=True, metavar="N")
    add("--batch-size", type=options.positive_count, metavar="N", help="default: 128")
    add("--learning-rate", type=options.positive_number, metavar="X", help="default: 5e-4")
    explained = "when the radius grows, as shares of the training (default: 0.07 0.8)"
    add("--schedule", type=options.number, nargs=2, metavar=("START", "END"), help=explained)
    add("--initialise", action="store_true", help="redraw the weights to suit interval bounds")
    add("--seed", type=options.count, default=0, metavar="N")
    add("--checkpoint", type=Path, metavar="FILE", help="written after each epoch; a rerun resumes")


def run(args: argparse.Namespace) -> int:
    import torch

    from boundprop.cli.session import image_reader
    from boundprop.io import spec_file
    from boundprop.io.atomic import writable
    from boundprop.io.images import stacked
    from boundprop.runs.models import open_model
    from boundprop.specs.task import usable
    from boundprop.training import Schedule, export, fit, initialise
    from boundprop.training.files import check_format

    check_format(args.output)
    writable(args.output, args.checkpoint, args.images)
    spec, outer = spec_file.read(args.spec), args.augment and spec_file.read(args.augment)
    if spec.property != bp.TopK(1):
        raise FormatError(f"{args.spec} states a property, but training is for the label's class")
    schedule, device = Schedule(*args.schedule or ()), usable(args.device)
    torch.manual_seed(args.seed)
    model = open_model(args.network)
    if isinstance(model, Path):
        raise ModelError(f"{model} cannot be trained: name a module, as package.module:factory")
    images, labels = stacked(list(islice(image_reader(args)(args.shape), args.limit)))
    if labels is None:
        raise FormatError(f"{args.images} has no labels: name them with --labels")

    shape = images.shape[1:]
    loss = _loss(args, spec.fitted(shape), outer and outer.fitted(shape))
    rates = {"batch_size": args.batch_size, "learning_rate": args.learning_rate}
    fit(
        (initialise(model) if args.initialise else model).to(device),
        images,
        labels,
        loss,
        epochs=args.epochs,
        schedule=schedule,
        seed=args.seed,
        checkpoint=args.checkpoint,
        progress=not args.quiet,
        **{name: value for name, value in rates.items() if value is not None},
    )
    export(model, args.output, shape)
    print(f"Trained on {len(images):,} images, and wrote {args.output}")
    return 0


def _loss(args: argparse.Namespace, spec: "SpecFile", outer: "SpecFile | None") -> "Loss":
    from boundprop.training import Adversarial, Augmented, Certified, Standard
    from boundprop.training.losses import Sum

    domain = bp.Crown(inner) if (inner := DOMAINS[args.domain]) else "interval"
    small = {"share": args.share, "around": args.around, "warm_up": args.warm_up}
    losses = {
        "standard": Standard(),
        "augmented": Augmented(spec.perturbations, clip=spec.clip),
        "adversarial": Adversarial(spec.perturbations, clip=spec.clip),
        "certified": Certified(spec.perturbations, domain, clip=spec.clip, **small),
    }
    loss = Sum(tuple((weight, losses[name]) for name, weight in args.loss or [("certified", 1.0)]))
    return loss if outer is None else Augmented(outer.perturbations, loss, clip=outer.clip)
