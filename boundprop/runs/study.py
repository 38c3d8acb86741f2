"""A model, a specification and a data set, checked against each other before any work."""

import hashlib
import itertools
import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from boundprop.errors import FormatError, ModelError, SpecError
from boundprop.io.digest import digest, network_digest
from boundprop.io.images import Images, Sample, stacked
from boundprop.io.models import load
from boundprop.io.models.normalise import normalised
from boundprop.io.spec_file import SpecFile
from boundprop.layers import Shape
from boundprop.network import Network
from boundprop.specs import checks
from boundprop.specs.pixel import Linf
from boundprop.specs.spec import Spec
from boundprop.specs.task import Task

_FACTORY = re.compile(r"[\w.]+:[\w.]+")


def open_model(name: str) -> nn.Module | Path:
    """The path of a file or, for `package.module:factory`, the module that it returns."""
    if Path(name).exists() or not _FACTORY.fullmatch(name):
        return Path(name)
    sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name.replace(".py:", ":"))
        module = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise ModelError(f"{name} failed: {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{name} returned a {type(module).__name__}, not an nn.Module")
    return module.eval()


def fit(
    model: nn.Module | Path, read: Callable[[Shape | None], Images], shape: Shape | None
) -> tuple[Network, Images]:
    """The imported model, and the data set read in the shape that it takes."""
    network = _declared(model)
    if shape is None and network is not None:
        shape = _picture(network.input_shape)
    images = read(shape)
    # A grey picture may have been saved as RGB, and an RGB model may be shown grey pictures.
    shapes = [images.shape]
    if shape is None and len(images.shape) == 3 and images.shape[0] in (1, 3):
        shapes.append((4 - images.shape[0], *images.shape[1:]))
    errors = []
    for candidate in shapes:
        try:
            if network is None or math.prod(network.input_shape) == math.prod(candidate):
                return network or load(model, candidate), read(candidate)
            raise SpecError(
                f"the images have shape {candidate}, but the model takes {network.input_shape}"
            )
        except (ModelError, SpecError) as error:
            errors.append(error)
    raise errors[0]


def _declared(model: nn.Module | Path) -> Network | None:
    """The network, if it can be imported without knowing the images' shape."""
    try:
        return load(model)
    except ModelError as error:
        if "input_shape" not in str(error):
            raise
        return None


def _picture(shape: Shape) -> Shape | None:
    """C x H x W, if a model's input is a picture."""
    if len(shape) == 3:
        return (shape[2], *shape[:2]) if shape[0] > 4 >= shape[2] else shape
    return (1, *shape) if len(shape) == 2 and min(shape) > 1 else None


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
            task = Task(network, spec, None)
            self.count, self.labelled, self.spec_digest = 1, True, digest(task.clauses)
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
            hashed = hashlib.sha256(f"{sample.label} {sample.pixels.shape}".encode())
            hashed.update(sample.pixels.astype("<f8").tobytes())
            self._digests += hashed.digest()
        self.count, self.labelled = sample.position + 1, sample.label is not None
        self.spec_digest = digest(replace(spec, description=""))
        Task(network, self.subject.on([sample]), None)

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
