"""Specifications in TOML, under the API's own names.

    [[perturbations]]
    type = "Fourier"
    band = "lowpass(2)"
    pixel_eps = "8/255"

Text in the place of a number is a small formula. It is parsed, and never run as Python.
"""

import ast
import dataclasses
import difflib
import math
import operator
import os
import re
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from boundprop.errors import FormatError, SpecError
from boundprop.io import files
from boundprop.io.images import read_images
from boundprop.specs import balls, checks, frequency, geometry, kernels, pixel, properties
from boundprop.specs.perturbation import Perturbation
from boundprop.specs.properties import Property
from boundprop.specs.spec import Spec

MOST_BYTES = 2**22
LONGEST_FORMULA = 200


def _named(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


PERTURBATIONS = _named(
    *(pixel.Linf, pixel.Box, balls.L1, balls.L2, kernels.GaussianBlur, kernels.Kernel),
    *(frequency.Fourier, frequency.Cosine, frequency.Filter, frequency.AmplitudeMix),
    *(geometry.Rotate, geometry.Translate, geometry.Scale, geometry.Shear, geometry.Light),
)
PROPERTIES = _named(properties.TopK, properties.Target, properties.Within, properties.Linear)
FUNCTIONS = _named(
    *(frequency.lowpass, frequency.bandpass, frequency.highpass),
    *(kernels.box_blur, kernels.motion_blur, kernels.sharpen),
)
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# Strings and comments match first, so that only a bare fraction such as 8/255 reaches the group.
_BARE_FRACTION = re.compile(
    r"""(?s:\"\"\".*?(?:\"\"\"|\Z)|'''.*?(?:'''|\Z))|"(?:\\.|[^"\\\n])*+"?|'[^'\n]*+'?|#.*"""
    r"|(-?[\d.]++(?:[ \t]*+/[ \t]*+[\d.]++)++)|[\w.]++"
)


@dataclass(frozen=True, eq=False)
class SpecFile:
    """A specification without its images."""

    perturbations: tuple[Perturbation, ...]
    property: Property = dataclasses.field(default_factory=properties.TopK)
    clip: tuple[float, float] | None = (0.0, 1.0)
    description: str = ""

    def fitted(self, shape: Sequence[int]) -> "SpecFile":
        """For images of this shape. A file cannot count them, so a list runs along the channels."""
        listed = tuple(_fitted(part, shape) for part in self.perturbations)
        return dataclasses.replace(self, perturbations=listed)

    def on(self, images: Any, labels: Any, positions: list[int] | None = None) -> Spec:
        """The specification for some images, which have these `positions` in their data set."""
        listed = list(self.fitted(checks.finite("images", images).shape[1:]).perturbations)
        if listed and isinstance(mix := listed[0], frequency.AmplitudeMix) and len(mix.others) > 1:
            positions = positions or list(range(len(images)))
            if max(positions) >= len(mix.others):
                count = len(mix.others)
                raise SpecError(f"image {max(positions)} has no partner among the {count} others")
            listed[0] = dataclasses.replace(mix, others=mix.others[positions])
        return Spec(images, labels, listed, self.property, clip=self.clip)


def _fitted(part: Perturbation, shape: Sequence[int]) -> Perturbation:
    if not isinstance(part, pixel.Linf | balls.L1 | balls.L2) or not isinstance(part.eps, tuple):
        return part
    eps = checks.finite("eps", part.eps)
    if eps.ndim == 1 and shape and len(eps) not in (1, shape[0]):
        raise SpecError(f"eps has {len(eps)} values for {shape[0]} channels")
    channels = eps.ndim == 1 and len(shape) > 1
    return dataclasses.replace(
        part, eps=eps.view(-1, *[1] * (len(shape) - 1)) if channels else eps[None]
    )


def read_spec(path: str | os.PathLike[str], images: Any, labels: Any) -> Spec:
    """The specification in a TOML file, for these images."""
    return read(Path(path)).on(images, labels)


def read(path: Path) -> SpecFile:
    with files.reading(path), path.open("rb") as file:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError(f"it is past the limit of {MOST_BYTES:,} bytes")
        text = _BARE_FRACTION.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], data.decode("utf-8-sig"))
        try:
            return _built(tomllib.loads(text), path.parent)
        except RecursionError:
            raise FormatError(f"{path} is nested too deeply") from None
        except SpecError as error:
            raise SpecError(f"{path}: {error}") from error


def _built(document: dict[str, Any], folder: Path) -> SpecFile:
    _check_names("key", document, ("description", "perturbations", "property", "clip"))
    tables = document.get("perturbations")
    if not tables:
        raise SpecError("it needs at least one [[perturbations]] table")
    listed = tables if isinstance(tables, list) else [tables]
    wanted, clip = document.get("property", {"type": "TopK"}), document.get("clip", [0, 1])
    return SpecFile(
        tuple(_object(table, PERTURBATIONS, folder) for table in listed),
        _object(wanted, PROPERTIES, folder),
        None if clip is False else checks.span("clip", _value(clip)),
        str(document.get("description", "")),
    )


def _check_names(what: str, found: Collection[str], known: Collection[str]) -> None:
    for name in found:
        if name not in known:
            close = difflib.get_close_matches(name[:LONGEST_FORMULA].title(), known, 1, 0.5)
            advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
            raise SpecError(f"unknown {what} {name!r}: {advice}")


def _object(table: Any, kinds: dict[str, Any], folder: Path) -> Any:
    if not isinstance(table, dict) or not isinstance(table.get("type"), str):
        raise SpecError(f'each table needs a type, such as type = "{next(iter(kinds))}"')
    given = dict(table)
    _check_names("type", [name := given.pop("type")], kinds)
    fields = {field.name: field for field in dataclasses.fields(kinds[name])}
    _check_names(f"key of {name}", given, fields)
    for key, field in fields.items():
        if key not in given and field.default is dataclasses.MISSING:
            raise SpecError(f"{name} needs {key!r}")
        if key == "others":
            given[key] = read_images(folder / str(given[key]))[0]
        elif key in given and field.type is not str:
            given[key] = _value(given[key])
    return kinds[name](**given)


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(item if isinstance(item, bool) else _value(item) for item in value)
    if isinstance(value, str):
        return formula(value)
    if type(value) not in (int, float) or abs(value) > torch.finfo(torch.float64).max:
        raise SpecError(f"{str(value)[:LONGEST_FORMULA]} is not a finite number or a list of them")
    return value


def formula(text: str) -> Any:
    """The value of numbers and `pi` under + - * /, or of one call such as `lowpass(2)`."""
    try:
        if len(text) > LONGEST_FORMULA:
            raise ValueError
        match tree := ast.parse(text.strip(), mode="eval").body:
            case ast.Call(ast.Name(name), arguments, keywords):
                _check_names("function", [name], FUNCTIONS)
                named = {str(keyword.arg): _number(keyword.value) for keyword in keywords}
                return FUNCTIONS[name](*map(_number, arguments), **named)
        return _value(_number(tree))
    except SpecError:
        raise
    except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise SpecError(
            f"cannot read {text[:LONGEST_FORMULA]!r}: write a number, a fraction such as 8/255, "
            "or a call such as lowpass(2)"
        ) from error


def _number(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name("pi"):
            return math.pi
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_number(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_number(left), _number(right))
    raise ValueError
