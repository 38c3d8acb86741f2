"""`boundprop demo`: two specifications on the network and the images that come with the package."""

import argparse
from time import perf_counter
from typing import Any

import boundprop as bp

TIMEOUT = 2.0


def register(commands: Any) -> None:
    summary = "verify a small Fashion-MNIST network against uneven light and rotation"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from boundprop.io.example import CLASSES, CREDIT

    net, images, labels = bp.example()
    perturbations = {
        "Uneven light: 9 frequencies, 8/255": bp.Fourier(bp.lowpass(2), pixel_eps=8 / 255),
        "Rotation: -10 to 10 degrees": bp.Rotate(-10, 10),
    }
    print(f"A small convolutional network, on {len(images)} test images\n")
    print(f"{'':<36}  verified  falsified  unknown  misclassified  seconds", flush=True)
    for name, perturbation in perturbations.items():
        start = perf_counter()
        results = bp.verify(net, bp.Spec(images, labels, perturbation), timeout=TIMEOUT)
        counts = "".join(f"{n:>{len(title) + 2}}" for title, n in results.counts().items())
        print(f"{name:<36}{counts}{perf_counter() - start:>9.1f}", flush=True)

    print("\nVerified: proved for every member of the set. Falsified: a member fools the network.")
    for index, result in enumerate(results):
        if (found := result.counterexample) is not None and not result.misclassified:
            before, after = CLASSES[labels[index]], CLASSES[found.output.argmax()]
            angle = found.parameters["angle"]
            print(f"Image {index}, turned by {angle:.1f} degrees, goes from {before} to {after}.")
            break
    print(f"\n{CREDIT}")
    return 0
