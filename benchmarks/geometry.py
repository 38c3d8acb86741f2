"""Geometric specifications, in the notation of the DeepG poster."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import Data, verdicts
from meters import product_share, timed
from suites import Row, suite

import boundprop as bp

# Each transform's ranges, and how to build it from a part of each.
TRANSFORMS: dict[str, tuple[Callable[..., list[tuple[float, float]]], Callable[..., Any]]] = {
    "R": (lambda a: [(-a, a)], lambda angle: bp.Rotate(*angle)),
    "T": (lambda x, y: [(-x, x), (-y, y)], bp.Translate),
    "Sc": (lambda p: [(1 - p / 100, 1 + p / 100)], lambda factor: bp.Scale(*factor)),
    "Sh": (lambda p: [(-p / 100, p / 100)], lambda slant: bp.Shear(*slant)),
    "B": (lambda p, b: [(1 - p / 100, 1 + p / 100), (-b, b)], bp.Light),
}

# Each network's specification, and the target time in F.
ROWS = {
    "mnist_deepg_rotate": ("R(30)", 800),
    "mnist_deepg_translate": ("T(2,2)", 8000),
    "mnist_deepg_scale_rotate_light": ("Sc(5) R(5) B(5,0.01)", 5000),
    "mnist_deepg_shear_rotate_scale_light": ("Sh(2) R(2) Sc(2) B(2,0.001)", 600),
    "cifar_deepg_rotate": ("R(10)", 2000),
    "cifar_deepg_rotate_shear": ("R(2) Sh(2)", 3000),
    "cifar_deepg_scale_rotate_light": ("Sc(1) R(1) B(1,0.001)", 12000),
    "mnist_cgt_rotate": ("R(30)", 500),
    "mnist_cgt_translate": ("T(2,2)", 5000),
    "cifar_cgt_rotate": ("R(10)", 750),
    "cifar_cnn7": ("R(2)", 3000),
}

# For the first seven rows: the poster's Interval and DeepG percentages, and our grid of splits
# along each spatial parameter.
POSTER = [
    (7.1, 87.8, 10),
    (0.0, 77.0, 8),
    (0.0, 34.0, 2),
    (1.0, 72.0, 1),
    (28.4, 87.8, 20),
    (0.0, 54.2, 2),
    (0.0, 54.4, 2),
]


def grid(notation: str, splits: int = 1) -> Iterator[tuple[Any, ...]]:
    """The perturbations of each cell, with every spatial range cut into `splits` parts."""
    choices = []
    for word in notation.split():
        name, numbers = word.rstrip(")").split("(")
        ranges, build = TRANSFORMS[name]
        ends = 2 if name == "B" else splits + 1
        faces = [
            np.linspace(*span, ends).tolist() for span in ranges(*map(float, numbers.split(",")))
        ]
        choices.append(
            [build(*cell) for cell in itertools.product(*map(itertools.pairwise, faces))]
        )
    return itertools.product(*choices)


CASES = [{"network": network, "specification": row[0]} for network, row in ROWS.items()]


@suite(CASES)
def geometry(data: Data, network: str, specification: str) -> Row:
    """`verify` with default options. The share of products is from the first ten images."""
    change = next(grid(specification))
    row = verdicts(data, network, change, data.images(network)) | {"target F": ROWS[network][1]}
    if data.device != "cpu":
        return row
    net, few = bp.load(data.path(network)), data.images(network, 10)
    return row | product_share(lambda: bp.verify(net, bp.Spec(*few, change), **data.options()))


@suite(CASES[: len(POSTER)])
def poster(data: Data, network: str, specification: str) -> Row:
    """The poster's first table: percent certified by DeepPoly on a fixed grid, and by `verify`."""
    interval, deepg, splits = POSTER[list(ROWS).index(network)]
    net, (images, labels) = bp.load(data.path(network)), data.images(network)
    correct = net(images).argmax(1) == labels
    images, labels, cells = images[correct], labels[correct], list(grid(specification, splits))

    def certified(relaxation: str) -> float:
        left, domain = torch.arange(len(images)), bp.DeepPoly(relaxation=relaxation)
        for cell in cells:
            if len(left):
                spec = bp.Spec(images[left], labels[left], cell)
                left = left[bp.bounds(net, spec, domain, upper=False).margin.cpu() > 0]
        return 100 * len(left) / len(images)

    lp, seconds = timed(lambda: certified("lp"))
    searched = bp.verify(net, bp.Spec(images, labels, next(grid(specification))), **data.options())
    return {
        "correct": len(images),
        "cells": len(cells),
        "poster Interval": interval,
        "our interval": certified("interval"),
        "poster DeepG": deepg,
        "our LP": lp,
        "LP s": seconds / len(images),
        "verify": 100 * searched.counts()["verified"] / len(images),
    }


@suite(CASES[:1])
def many(data: Data, network: str, specification: str) -> Row:
    """All 10,000 MNIST test images in one call."""
    return verdicts(data, network, next(grid(specification)), data.images(network, 10_000))
