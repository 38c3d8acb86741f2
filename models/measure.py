"""Measure trained networks on unseen images: a Markdown row for each test of each recipe.

The columns are percentages of all the images, and count only those that are classified correctly.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from recipes import RECIPES
from torch import Tensor
from train import split_cifar

import boundprop as bp

BOUNDS = {
    "Forward + backward": bp.Crown("forward", relaxation="closed"),
    "CROWN": bp.Crown(relaxation="closed"),
}


def measured(
    net: bp.Network, images: Tensor, labels: Tensor, change: Any, timeout: float, bounds: bool
) -> dict[str, str]:
    spec = bp.Spec(images, labels, change(images) if callable(change) else change)
    correct = torch.cat([net.source(part).argmax(1) for part in images.split(100)]) == labels

    def having(results: bp.Results, status: str) -> Tensor:
        return torch.tensor([result.status == status for result in results])

    found = {"Clean": correct}
    if bounds:
        found["Attacked"] = ~having(bp.attack(net, spec), "falsified")
        found |= {k: bp.bounds(net, spec, d, upper=False).margin > 0 for k, d in BOUNDS.items()}
    results = bp.verify(net, spec, timeout=timeout)
    found |= {name: having(results, name.lower()) for name in ("Verified", "Falsified", "Unknown")}
    row = {name: f"{100 * (x & correct).double().mean():.4g}" for name, x in found.items()}
    return row | {"ms": f"{1000 * sum(result.seconds for result in results) / len(results):.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help="%(choices)s")
    parser.add_argument(
        "--images", type=Path, required=True, help="the test set; for CIFAR-10, the training set"
    )
    parser.add_argument("--limit", type=int, default=1000, help="how many images")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each image")
    parser.add_argument("--bounds", action="store_true", help="add PGD alone, and single bounds")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="has NAME.onnx")
    args = parser.parse_args()

    headed = False
    for name in args.names:
        net, cifar = bp.load(args.folder / f"{name}.onnx"), name.startswith("cifar")
        data = split_cifar(args.images)[1] if cifar else bp.read_images(args.images)
        images, labels = (part[: args.limit] for part in data)
        for test, change in RECIPES[name].tests.items():
            row = {"Network": name, "Test": test}
            row |= measured(net, images, labels, change, args.timeout, args.bounds)
            lines = [row.values()] if headed else [row, ["---"] * len(row), row.values()]
            print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)
            headed = True


if __name__ == "__main__":
    main()
