"""Measure trained networks on unseen images: a Markdown row for each test of each recipe.

The columns are percentages of all the images, and count only those that are classified correctly.
"""

import argparse
from pathlib import Path

import torch
from recipes import RECIPES
from torch import Tensor
from train import split_cifar

import boundprop as bp

BOUNDS = {
    "Interval": bp.Interval(relaxation="closed"),
    "Forward + backward": bp.Crown("forward", relaxation="closed"),
    "CROWN": bp.Crown(relaxation="closed"),
}


def classified(net: bp.Network, images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([net.source(part).argmax(1) for part in images.split(100)]) == labels


def measured(net: bp.Network, spec: bp.Spec, methods: list[str], timeout: float) -> dict[str, str]:
    def having(results: bp.Results, status: str) -> Tensor:
        return torch.tensor([result.status == status for result in results])

    found, times = {"Clean": classified(net, spec.images, spec.labels)}, {}
    if "bounds" in methods:
        found["Attacked"] = ~having(bp.attack(net, spec), "falsified")
        found |= {k: bp.bounds(net, spec, d, upper=False).margin > 0 for k, d in BOUNDS.items()}
    if "verify" in methods:
        results = bp.verify(net, spec, timeout=timeout)
        found |= {k: having(results, k.lower()) for k in ("Verified", "Falsified", "Unknown")}
        each = [1000 * result.seconds for result in results]
        times = {"Mean ms": f"{sum(each) / len(each):.0f}", "Longest ms": f"{max(each):.0f}"}
    return {
        k: f"{100 * (x & found['Clean']).double().mean():.4g}" for k, x in found.items()
    } | times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help="%(choices)s")
    parser.add_argument(
        "--images", type=Path, required=True, help="the test set; for CIFAR-10, the training set"
    )
    parser.add_argument("--limit", type=int, default=1000, help="how many images")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each image")
    parser.add_argument(
        "--by",
        nargs="+",
        choices=("bounds", "verify"),
        default=["verify"],
        help="bounds: PGD alone, and one bound in each of three domains",
    )
    parser.add_argument("--correct", type=int, help="take only this many, all correctly classified")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="has NAME.onnx")
    args = parser.parse_args()

    headed = False
    for name in args.names:
        net, cifar = bp.load(args.folder / f"{name}.onnx"), name.startswith("cifar")
        data = split_cifar(args.images)[1] if cifar else bp.read_images(args.images)
        images, labels = (part[: args.limit] for part in data)
        if args.correct:
            right = classified(net, images, labels)
            print(f"{name} classifies {right.double().mean():.1%} of {len(right):,} correctly\n")
            images, labels = (part[right][: args.correct] for part in (images, labels))
        for test, change in RECIPES[name].tests.items():
            spec = bp.Spec(images, labels, change(images) if callable(change) else change)
            row = {"Network": name, "Test": test} | measured(net, spec, args.by, args.timeout)
            lines = [row.values()] if headed else [row, ["---"] * len(row), row.values()]
            print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)
            headed = True


if __name__ == "__main__":
    main()
