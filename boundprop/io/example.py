"""The small network and the test images that come with the package."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from boundprop.io.models import load
from boundprop.network import Network
from boundprop.specs import checks

FOLDER = Path(__file__).parents[1] / "data"
CREDIT = "Images: Fashion-MNIST, by Zalando Research (Xiao, Rasul and Vollgraf, 2017), MIT licence."
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def example(count: int = 100) -> tuple[Network, Tensor, Tensor]:
    """A Fashion-MNIST network, up to 100 test images (N x 1 x 28 x 28 in [0, 1]), and labels."""
    checks.whole("count", count, 1)
    with np.load(FOLDER / "fashion_test.npz") as data:
        images, labels = (torch.from_numpy(data[name][:count]) for name in ("images", "labels"))
    return load(FOLDER / "fashion.onnx"), images / 255, labels.long()
