"""Train one network of the training experiments, export it, and measure it on unseen images.

The settings are starting points. manifest.toml lists the networks that have been trained.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import architectures as nets
import torch
from torch import Tensor, nn

import boundprop as bp
from boundprop.io.images import read_images
from boundprop.training import (
    Adversarial,
    Augmented,
    Certified,
    Loss,
    Standard,
    export,
    fit,
    initialise,
)

HELD_OUT = 1000
DARK = 0.3


@dataclass(frozen=True)
class Recipe:
    """The network is tested on `perturbations`. A certified one starts from `initialise`."""

    architecture: Callable[[], nn.Module]
    perturbations: object
    loss: Loss
    epochs: int
    certified: bool = False


def frequency() -> dict[str, Recipe]:
    """The ways to train `cifar_deep` for a field of 9 or 49 frequencies, at 8/255."""
    recipes = {}
    fields = {
        "d9": bp.Fourier(bp.lowpass(2), eps=8 / 255 / 9, norm="box"),
        "d49": bp.Fourier(bp.lowpass(4), eps=8 / 255 / 49, norm="box"),
    }
    for name, field in fields.items():
        # Forward + backward takes a pass for each frequency, so the wide field trains on intervals.
        domain = bp.Crown("forward") if name == "d9" else "interval"
        ways = {
            "standard": Standard(),
            "augmented": Augmented(field),
            "adversarial": Adversarial(field),
            "certified": Certified(field, domain, warm_up=0.5),
            "pixel_certified": Certified(bp.Linf(8 / 255), warm_up=0.5),
        }
        for way, loss in ways.items():
            certified = isinstance(loss, Certified)
            recipes[f"cifar_{name}_{way}"] = Recipe(nets.cifar_deep, field, loss, 20, certified)
    cosine = bp.Cosine(bp.lowpass(3), pixel_eps=8 / 255)
    loss = Certified(cosine, bp.Crown("forward"), warm_up=0.5)
    return recipes | {"cifar_cosine_certified": Recipe(nets.cifar_deep, cosine, loss, 20, True)}


def darkness() -> dict[str, Recipe]:
    """Towards the low-frequency amplitudes of another image, darkened."""

    def darker(images: Tensor) -> bp.Perturbation:
        return bp.AmplitudeMix(DARK * images.roll(1, 0), bp.lowpass(2), (0, 0.25))

    ways = {
        "standard": Standard(),
        "augmented": Augmented(darker),
        "certified": Certified(darker, bp.Crown("forward"), warm_up=0.5),
    }
    return {
        f"cifar_dark_{way}": Recipe(nets.cifar_deep, darker, loss, 20, way == "certified")
        for way, loss in ways.items()
    }


def geometry() -> dict[str, Recipe]:
    """The DeepG poster's six ways under T(2, 2), its Fashion-MNIST rows, and MNIST under R(30)."""
    shift, noise = bp.Translate(x=(-2, 2), y=(-2, 2)), bp.Linf(0.1)
    ways = {"standard": Standard(), "pgd": Adversarial(noise), "diffai": Certified(noise)}
    recipes = {}
    for way, loss in ways.items():
        for suffix, whole in ("", loss), ("_augmented", Augmented(shift, then=loss)):
            recipe = Recipe(nets.mnist_deepg, shift, whole, 10, way == "diffai")
            recipes[f"mnist_translate_{way}{suffix}"] = recipe

    light = bp.Light(contrast=(0.98, 1.02), brightness=(-0.01, 0.01))
    small_boxes = {
        "mnist_rotate": [bp.Rotate(-30, 30)],
        "fashion_scale": [bp.Scale(0.8, 1.2)],
        "fashion_rotate_light": [bp.Rotate(-10, 10), light],
        "fashion_scale_rotate_shear": [
            bp.Scale(0.97, 1.03),
            bp.Rotate(-3, 3),
            bp.Shear(-0.02, 0.02),
        ],
    }
    for name, moves in small_boxes.items():
        architecture = nets.mnist_deepg if name == "mnist_rotate" else nets.fashion_deepg
        loss = 0.5 * Augmented(moves) + 0.5 * Certified(moves, share=0.01)
        recipes[name] = Recipe(architecture, moves, loss, 15, True)
    return recipes


RECIPES = frequency() | darkness() | geometry()


def measure(path: Path, recipe: Recipe, images: Tensor, labels: Tensor, timeout: float) -> None:
    given, net = recipe.perturbations, bp.load(path)
    spec = bp.Spec(images, labels, given(images) if callable(given) else given)
    correct = int((net(images).argmax(1) == labels).sum())
    proved = int(
        (bp.bounds(net, spec, bp.Crown(relaxation="closed"), upper=False).margin > 0).sum()
    )
    unbroken = sum(result.counterexample is None for result in bp.attack(net, spec))
    print(f"Of {len(spec)}: {correct} correct, {unbroken} unbroken, {proved} proved by one bound")
    print(bp.verify(net, spec, timeout=timeout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--train", type=Path, required=True, help="the training images")
    parser.add_argument("--test", type=Path, help=f"default: {HELD_OUT:,} held out from --train")
    parser.add_argument("--limit", type=int, help="measure on only this many images")
    parser.add_argument("--epochs", type=int, help="in place of the recipe's own")
    parser.add_argument("--timeout", type=float, default=10, help="seconds for each image")
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="for the output")
    args = parser.parse_args()
    recipe, path = RECIPES[args.name], args.folder / f"{args.name}.onnx"

    torch.manual_seed(0)
    train = read_images(args.train)
    if args.test:
        test = read_images(args.test)
    else:
        order = torch.randperm(len(train[0]))
        test, train = ([t[part] for t in train] for part in (order[:HELD_OUT], order[HELD_OUT:]))
    model = initialise(recipe.architecture()) if recipe.certified else recipe.architecture()
    fit(
        model.to(args.device),
        *train,
        recipe.loss,
        epochs=args.epochs or recipe.epochs,
        checkpoint=path.with_suffix(".checkpoint"),
        progress=True,
    )
    export(model, path, train[0].shape[1:])
    measure(path, recipe, *(t[: args.limit] for t in test), args.timeout)


if __name__ == "__main__":
    main()
