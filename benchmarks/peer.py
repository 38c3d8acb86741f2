"""The same bounds from auto_LiRPA, which is never a dependency: put its checkout on PYTHONPATH."""

import itertools
import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import Tensor, nn

METHODS = {
    "crown": "CROWN",
    "deeppoly": "CROWN",
    "crown-ibp": "CROWN-IBP",
    "interval": "IBP",
    "forward+backward": "Forward+Backward",
}


def waves(d: int, shape: torch.Size) -> Tensor:
    """d x C x H x W: the reduced encoder of a low band, in which (k, l) and (-k, -l) are merged."""
    reach, (_, height, width) = math.isqrt(d) // 2, shape
    rows, columns = torch.arange(height)[:, None] / height, torch.arange(width) / width
    band = itertools.product(range(-reach, reach + 1), repeat=2)
    angles = [2 * math.pi * (k * rows + m * columns) for k, m in band if (k, m) > (0, 0)]
    pairs = [2 * wave(angle) for angle in angles for wave in (torch.cos, torch.sin)]
    return torch.stack([torch.ones(height, width), *pairs])[:, None].expand(d, *shape)


class Encoded(nn.Module):
    """A network behind an encoder and the clip, with parameters in [-1, 1]."""

    def __init__(self, model: nn.Module, basis: Tensor) -> None:
        super().__init__()
        self.model, self.shape = model, basis.shape[1:]
        self.register_buffer("encoder", basis.flatten(1).T.contiguous())
        self.train(model.training)

    def forward(self, t: Tensor, pixels: Tensor) -> Tensor:
        # The image comes flat, since patch mode fails on a second input with rows and columns.
        x = (F.linear(t, self.encoder) + pixels).view(-1, *self.shape)
        return self.model(1 - F.relu(1 - F.relu(x)))


class Peer:
    """A loaded network, and `Linf(eps)` or a field of d waves. The encoder is made once."""

    def __init__(
        self, model: nn.Module, images: Tensor, eps: float, d: int | None, method: str, mode: str
    ) -> None:
        self.eps, self.d, self.method = eps, d, METHODS[method]
        self.normalises = any(isinstance(m, nn.BatchNorm2d) and m.training for m in model.modules())
        if d:
            model = Encoded(model, eps / d * waves(d, images.shape[1:]).to(images.device))
        pair = images[[0, -1]]
        example = (pair.new_zeros(2, d), pair.flatten(1)) if d else (pair,)
        with warnings.catch_warnings(action="ignore"):
            self.module = BoundedModule(model, example, {"conv_mode": mode})
        self.module.train(model.training)
        classes = torch.eye(10, device=images.device)
        self.rows = torch.stack([(row - classes)[row == 0] for row in classes])

    def margins(self, images: Tensor, labels: Tensor) -> Tensor:
        """N x 9 lower bounds."""
        inputs = self._inputs(images)
        if self.normalises:
            self.module(*inputs)  # for the clean batch's statistics
        options = {"method": self.method, "bound_upper": False}
        return self.module.compute_bounds(inputs, C=self.rows[labels], **options)[0]

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = F.pad(-self.margins(images, labels), (1, 0))
        return F.cross_entropy(logits, torch.zeros_like(labels))

    def _inputs(self, images: Tensor) -> tuple[Any, ...]:
        if self.d:
            ones = images.new_ones(len(images), self.d)
            return _box(0 * ones, -ones, ones), images.flatten(1)
        return (_box(images, (images - self.eps).clamp_min(0), (images + self.eps).clamp_max(1)),)


def _box(centre: Tensor, lower: Tensor, upper: Tensor) -> BoundedTensor:
    return BoundedTensor(centre, PerturbationLpNorm(norm=math.inf, x_L=lower, x_U=upper))
