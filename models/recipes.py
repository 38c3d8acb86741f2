"""How each network of the training experiments is made, and what it is tested on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import architectures as nets
from torch import Tensor, nn

import boundprop as bp
from boundprop.training import Adversarial, Augmented, Certified, Loss, Schedule, Standard

FIELDS = {
    "d9": bp.Fourier(bp.lowpass(2), eps=8 / 255 / 9, norm="box"),
    "d49": bp.Fourier(bp.lowpass(4), eps=8 / 255 / 49, norm="box"),
}
COSINE = bp.Cosine(bp.lowpass(3), pixel_eps=8 / 255)
SHIFT = bp.Translate(x=(-2, 2), y=(-2, 2))
WARM_UP, AT_ONCE = Schedule(0.05, 0.5), Schedule(0, 0)
QUICK_ATTACK = bp.PGD(steps=3, step_size=1.0, restarts=1, grid=0)


def darker(images: Tensor) -> bp.Perturbation:
    """Towards the low-frequency amplitudes of another image, darkened."""
    return bp.AmplitudeMix(0.3 * images.roll(1, 0), bp.lowpass(2), (0, 0.5))


@dataclass(frozen=True)
class Recipe:
    """One network.

    Attributes:
        tests: The perturbations on which it is measured, by name.
        plain_epochs: Standard training that comes first, since a dear loss gains nothing early on.
        narrow_start: Whether to start from `initialise`, which keeps intervals narrow.
        limit: Train on only this many images.
    """

    architecture: Callable[[], nn.Module]
    tests: dict[str, Any]
    loss: Loss
    epochs: int
    plain_epochs: int = 0
    narrow_start: bool = False
    batch_size: int = 128
    learning_rate: float = 2e-3
    schedule: Schedule = WARM_UP
    limit: int | None = None


def cifar() -> dict[str, Recipe]:
    """The Fourier paper's ways to train. Each takes `cifar_deep` through 12 epochs."""
    deep, dark, cosine = partial(Recipe, nets.cifar_deep), {"dark": darker}, {"cosine": COSINE}
    d9, d49 = ({name: field} for name, field in FIELDS.items())

    def forward_backward(test: dict[str, Any]) -> Recipe:
        loss = Certified(*test.values(), bp.Crown("forward"))
        return deep(test, 0.3 * Standard() + 0.7 * loss, 2, plain_epochs=10, batch_size=64)

    # Forward + backward takes a pass for each coefficient, so 49 train on intervals.
    small_boxes = 0.5 * Standard() + 0.5 * Certified(FIELDS["d49"], share=0.1)
    pixels = Certified(bp.Linf(8 / 255), warm_up=0.5)
    recipes = {
        "standard": deep(FIELDS | cosine | dark, Standard(), 12),
        "pixel_certified": deep(FIELDS | cosine, pixels, 12, narrow_start=True),
        "d9_certified": forward_backward(d9),
        "d49_certified": deep(d49, small_boxes, 12),
        "cosine_certified": forward_backward(cosine),
        "dark_augmented": deep(dark, Augmented(darker), 12),
        "dark_certified": forward_backward(dark),
    }
    for name, field in FIELDS.items():
        recipes[f"{name}_augmented"] = deep({name: field}, Augmented(field), 12)
        recipes[f"{name}_adversarial"] = deep({name: field}, Adversarial(field, QUICK_ATTACK), 12)
    return {f"cifar_{name}": recipe for name, recipe in recipes.items()}


def translation() -> dict[str, Recipe]:
    """The DeepG poster's six ways to train for T(2, 2)."""
    noise, recipes = bp.Linf(0.1), {}
    ways = {
        "standard": Standard(),
        "pgd": Adversarial(noise, QUICK_ATTACK),
        "diffai": 0.5 * Standard() + 0.5 * Certified(noise),
    }
    for way, loss in ways.items():
        for suffix, whole in ("", loss), ("_augmented", Augmented(SHIFT, then=loss)):
            recipes[f"mnist_{way}{suffix}"] = Recipe(nets.mnist_medium, {"T(2,2)": SHIFT}, whole, 8)
    return recipes


def rotation() -> dict[str, Recipe]:
    """MNIST under R(30): a somewhat wider set at random, and the worst of a few angles."""
    turn, jitter = bp.Rotate(-30, 30), (bp.Scale(0.92, 1.08), bp.Translate((-1, 1), (-1, 1)))
    ends = bp.PGD(steps=0, restarts=1, grid=2)
    loss = 0.7 * Augmented([*jitter, bp.Rotate(-35, 35)]) + 0.3 * Adversarial(turn, ends)
    return {"mnist_rotate": Recipe(nets.mnist_deepg, {"R(30)": turn}, loss, 9, schedule=AT_ONCE)}


def fashion() -> dict[str, Recipe]:
    """The poster's three Fashion-MNIST rows, on small boxes as in CGT."""

    def recipe(test: str, *moves: bp.Perturbation) -> Recipe:
        loss = 0.9 * Augmented(moves) + 0.1 * Certified(moves, share=0.005)
        return Recipe(nets.fashion_medium, {test: moves}, loss, 6, plain_epochs=2)

    light = bp.Light((0.98, 1.02), (-0.01, 0.01))
    three = bp.Scale(0.97, 1.03), bp.Rotate(-3, 3), bp.Shear(-0.02, 0.02)
    return {
        "fashion_scale": recipe("Sc(20)", bp.Scale(0.8, 1.2)),
        "fashion_rotate_light": recipe("R(10), B(2, 0.01)", bp.Rotate(-10, 10), light),
        "fashion_scale_rotate_shear": recipe("Sc(3), R(3), Sh(2)", *three),
    }


def resnet() -> dict[str, Recipe]:
    """A third of an epoch. Tiny boxes on a few images keep the bounds from growing with depth."""
    turn = bp.Rotate(-2, 2)
    loss = Standard() + 0.1 * Certified(turn, share=0.001, count=3)
    options = {"batch_size": 32, "learning_rate": 1e-3, "schedule": AT_ONCE, "limit": 16_000}
    return {"cifar_resnet18": Recipe(nets.resnet18, {"R(2)": turn}, loss, 1, **options)}


RECIPES = cifar() | translation() | rotation() | fashion() | resnet()
