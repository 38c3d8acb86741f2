"""Runs of the user's own model: the one place where a counterexample is issued."""

from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.attacks.attack import batches
from boundprop.results import Counterexample
from boundprop.specs.task import Task


def replay(task: Task, index: Tensor, points: Tensor) -> list[Counterexample | None]:
    """For each of B points, the counterexample that the nearest member makes, if it is one."""
    found: list[Counterexample | None] = []
    for part in batches(task, len(index)):
        members, images = _members(task, index[part], points[part])
        inputs = images.to(task.network.dtype)
        outputs = _run(task, inputs)
        for n, member, x, y in zip(index[part].tolist(), members, inputs, outputs, strict=True):
            broken = bool(y.isfinite().all()) and task.spec.property.broken(task.clauses, n, x, y)
            parameters = task.pipeline.describe(member.clone(), n) if broken else {}
            output = y[: task.model_outputs].clone()
            found.append(Counterexample(parameters, x.clone(), output) if broken else None)
    return found


class Baseline(NamedTuple):
    """What the user's model does with each of N inputs before any search.

    Attributes:
        misclassified: The unperturbed input breaks the property.
        margin: The model's margin on the mildest member of the set.
        stray: How far its rows there are from the real-valued network's. Infinite after a NaN.
    """

    misclassified: Tensor
    margin: Tensor
    stray: Tensor


def baseline(task: Task, index: Tensor) -> Baseline:
    parts = [_baseline(task, index[part]) for part in batches(task, len(index))]
    return Baseline(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _baseline(task: Task, index: Tensor) -> Baseline:
    network, clauses = task.network, task.clauses[index]
    originals = task.pipeline.images[index].to(network.dtype)
    inputs = _members(task, index, task.pipeline.mildest(index))[1].to(network.dtype)
    theirs = _run(task, inputs).double()
    unperturbed = theirs if torch.equal(inputs, originals) else _run(task, originals).double()

    ours = network.final(network(task.inputs(inputs.double())))
    stray = (clauses.values(theirs) - clauses.values(ours)).abs().amax((1, 2))
    stray = stray.nan_to_num(torch.inf, torch.inf)
    return Baseline(clauses.margin(unperturbed) <= 0, clauses.margin(theirs), stray)


def _members(task: Task, index: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    region = task.pipeline.region[index]
    members = region.representable(region.project(points.double()), task.network.dtype)
    return members, task.pipeline.apply(members, index)


def _run(task: Task, images: Tensor) -> Tensor:
    return task.network.source(task.inputs(images).clone(memory_format=torch.contiguous_format))
