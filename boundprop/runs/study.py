"""A model, a specification and a data set, checked against each other before any work."""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from boundprop.errors import FormatError, SpecError
from boundprop.io.digest import digest, network_digest
from boundprop.io.images import Images, Sample, stacked
from boundprop.io.models.normalise import normalised
from boundprop.io.spec_file import SpecFile
from boundprop.io.vnnlib import Query
from boundprop.network import Network
from boundprop.specs import checks
from boundprop.specs.pixel import Linf
from boundprop.specs.properties import Target
from boundprop.specs.spec import Spec
from boundprop.specs.task import Task


@dataclass(frozen=True, eq=False)
class Subject:
    """All that a worker needs besides the images. `spec` may be complete, as VNN-LIB's is."""

    network: Network
    spec: SpecFile | Spec

    def on(self, samples: list[Sample]) -> Spec:
        """An image with no label is held to the class that the model gives it."""
        if isinstance(self.spec, Spec):
            return self.spec
        images, labels = stacked(samples)
        positions = [sample.position for sample in samples]
        if labels is None and self.spec.property.ranks:
            task = Task(self.network, Spec(images, [0] * len(images), Linf(0), clip=None), None)
            inputs = task.inputs(images).to(self.network.dtype).contiguous()
            labels = self.network.source(inputs).argmax(1)
        return self.spec.on(images, labels, positions)


class Study:
    """Reads the data set through once, so that a bad image stops the run before it starts.

    Attributes:
        count: How many images take part.
        labelled: Whether they have labels of their own.
    """

    def __init__(
        self,
        network: Network,
        spec: SpecFile | Spec,
        images: Images | None,
        limit: int | None = None,
        mean: Any = None,
        std: Any = None,
    ) -> None:
        if mean is not None or std is not None:
            network = normalised(
                network, 0.0 if mean is None else mean, 1.0 if std is None else std
            )
        self.subject, self.images, self.limit = Subject(network, spec), images, limit
        self.network_digest = network_digest(network)
        self._digests = bytearray()
        if isinstance(spec, Spec):
            assert isinstance(spec.property, Query)
            task, self.count, self.labelled = Task(network, spec, None), 1, True
            self.spec_digest = digest([task.clauses, spec.property.particulars()])
            self._digests += bytes.fromhex(
                digest([task.pipeline.region.lower, task.pipeline.region.upper])
            )
            return
        assert images is not None
        folders = len(images.sorted_classes)
        if spec.property.ranks and folders not in (0, network.outputs):
            raise FormatError(
                f"{images.path} has {folders} class folders and the model has {network.outputs} "
                "classes: list their names with --classes, or number the folders"
            )
        for sample in self.samples():
            _check(sample, spec, network.outputs)
            self._check_target(sample)
            hashed = hashlib.sha256(f"{sample.label} {sample.pixels.shape}".encode())
            hashed.update(sample.pixels.astype("<f8").tobytes())
            self._digests += hashed.digest()
        self.count, self.labelled = sample.position + 1, sample.label is not None
        self.spec_digest = digest(replace(spec.fitted(images.shape), description=""))
        Task(network, self.subject.on([sample]), None)

    def _check_target(self, sample: Sample) -> None:
        if isinstance(wanted := self.subject.spec.property, Target):
            label = self.subject.on([sample]).labels if sample.label is None else sample.label
            target = checks.classes("target", wanted.target).tolist()
            if target == checks.classes("label", label).tolist():
                raise SpecError(f"{sample.name} is of class {target[0]}, which is the target")

    def samples(self, chosen: Collection[int] | None = None) -> Iterator[Sample]:
        if self.images is None:
            everything = iter([Sample(0, "", None, np.empty(0))])
        else:
            everything = itertools.islice(self.images, self.limit)
        if chosen is None:
            return everything
        return itertools.islice((x for x in everything if x.position in chosen), len(chosen))

    def data_digest(self, count: int) -> str:
        """Of the first `count` images and their labels, whatever the format of their file."""
        return hashlib.sha256(self._digests[: 32 * count]).hexdigest()


def _check(sample: Sample, spec: SpecFile, classes: int) -> None:
    if spec.property.ranks and (sample.label or 0) >= classes:
        raise SpecError(
            f"{sample.name} has label {sample.label}, out of range for {classes} classes"
        )
    checks.in_clip_range(f"the pixels of {sample.name}", torch.from_numpy(sample.pixels), spec.clip)
