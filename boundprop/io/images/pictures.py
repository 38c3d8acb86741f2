"""Pictures, alone or in a folder with one subfolder for each class."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from boundprop.errors import FormatError
from boundprop.io import files
from boundprop.io.images.raw import MOST_VALUES, Raw

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"}
MOST_PIXELS = MOST_VALUES // 4
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_DAMAGE = (Image.DecompressionBombError, SyntaxError, TypeError, IndexError, OverflowError)


def picture(path: Path) -> np.ndarray:
    """C x H x W, upright as displayed: grey, RGB or RGBA."""
    quietly = warnings.catch_warnings(action="ignore")
    with files.reading(path, *_DAMAGE), quietly, Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MOST_PIXELS:
            size = f"{image.width} x {image.height}"
            raise ValueError(f"{size} is past the limit of {MOST_PIXELS:,} pixels")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            return np.asarray(image, np.float32)[None] / np.float32(65535)
        if image.mode == "F":
            return np.asarray(image)[None]
        plain = "L" if image.mode in ("1", "L") else "RGB"
        values = np.asarray(image.convert("RGBA" if image.has_transparency_data else plain))
        return np.atleast_3d(values).transpose(2, 0, 1)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def class_names(folder: Path) -> list[str]:
    """The subfolders, sorted as torchvision's `ImageFolder` numbers them."""
    with files.reading(folder):
        return sorted(p.name for p in folder.iterdir() if p.is_dir() and _visible(p.name))


def _pictures(names: list[str]) -> list[str]:
    return sorted(n for n in names if _visible(n) and Path(n).suffix.lower() in SUFFIXES)


def read(path: Path) -> Iterator[Raw]:
    if not path.is_dir():
        yield Raw(path.name, None, picture(path))
        return
    classes, loose = class_names(path), _pictures(os.listdir(path))
    if classes and loose:
        raise FormatError(f"{path} holds both class folders and pictures, such as {loose[0]!r}")
    for name in loose:
        yield Raw(name, None, picture(path / name))
    for label in classes:
        for folder, inner, names in os.walk(path / label):
            inner[:] = sorted(filter(_visible, inner))
            for file in (Path(folder, name) for name in _pictures(names)):
                yield Raw(file.relative_to(path).as_posix(), label, picture(file))
