"""The model that a command names, imported in the shape of its images."""

import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn

from boundprop.errors import ModelError, SpecError
from boundprop.io.images import Images
from boundprop.io.models import load
from boundprop.io.models.record import MissingShape
from boundprop.layers import Shape
from boundprop.network import Network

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
    except MissingShape:
        return None


def _picture(shape: Shape) -> Shape | None:
    """C x H x W, if a model's input is a picture."""
    if len(shape) == 3:
        return (shape[2], *shape[:2]) if shape[0] > 4 >= shape[2] else shape
    return (1, *shape) if len(shape) == 2 and min(shape) > 1 else None
