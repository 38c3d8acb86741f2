"""The paper's encoding network, piece by piece, as torch modules.

Fourier coefficients are ... x 2 x rows x columns: the real part, then the imaginary part, with the
constant wave first, as `numpy.fft.fft2` orders them. Every module works in its input's dtype.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from boundprop.layers import Clamp
from boundprop.specs import checks
from boundprop.specs.frequency.bands import highpass
from boundprop.specs.frequency.waves import Broadcast, CosineWaves, FourierWaves
from boundprop.specs.perturbation import Perturbation
from boundprop.specs.spec import Spec

CPU = torch.device("cpu")


def _size(height: int, width: int) -> tuple[int, int]:
    checks.whole("height", height, 1)
    checks.whole("width", width, 1)
    return height, width


class ChannelBroadcast(nn.Module):
    """White light: N x 1 x H x W becomes N x channels x H x W."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        checks.whole("channels", channels, 1)
        self.layer = Broadcast(channels)

    def forward(self, plane: Tensor) -> Tensor:
        return self.layer(plane)


class ConjugateMirror(nn.Module):
    """Keeps one half-plane of a spectrum, and gives each partner the conjugate.

    The half that is kept is the one on which `Fourier` and `Filter` read their sectors.
    """

    source: Tensor
    sign: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        waves = FourierWaves(highpass(0), _size(height, width), 1, CPU)
        own, opposite = (waves.places(f) for f in (waves.frequencies, -waves.frequencies))
        plain = waves.counting(height, width)
        source = torch.fft.fftshift(plain).flatten()[torch.maximum(own, opposite)]
        source, sign = (
            torch.fft.ifftshift(shifted.view(height, width))
            for shifted in (source, (own - opposite).sign())
        )
        self.register_buffer("source", source.flatten())
        self.register_buffer("sign", torch.stack([torch.ones_like(sign), sign]))

    def forward(self, spectrum: Tensor) -> Tensor:
        return spectrum.flatten(-2)[..., self.source].view(spectrum.shape) * self.sign.to(spectrum)


class IDFT(nn.Module):
    """The real part of the inverse transform, with no normalising factor.

    It maps ... x 2 x rH x rW to the top-left ... x H x W of the result, where r is `resolution`.
    """

    down: Tensor
    along: Tensor

    def __init__(self, height: int, width: int, resolution: int = 1) -> None:
        super().__init__()
        checks.whole("resolution", resolution, 1)
        waves = FourierWaves(highpass(0), _size(height, width), resolution, CPU)
        down, along = waves.factors(*map(waves.counting, waves.grid))
        self.register_buffer("down", down)
        self.register_buffer("along", along.T)

    def forward(self, spectrum: Tensor) -> Tensor:
        half = self.down.to(spectrum) @ spectrum.flatten(-3, -2)
        return torch.cat(half.chunk(2, -2), -1) @ self.along.to(spectrum)


class IDCT(nn.Module):
    """The orthonormal type-II inverse cosine transform of ... x H x W coefficients."""

    down: Tensor
    along: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        waves = CosineWaves(highpass(0), _size(height, width), CPU)
        down, along = waves.factors(*waves.axes)
        self.register_buffer("down", down)
        self.register_buffer("along", along.T)

    def forward(self, spectrum: Tensor) -> Tensor:
        return self.down.to(spectrum) @ spectrum @ self.along.to(spectrum)


class SegmentInterpolator(nn.Module):
    """start + alpha (end - start). The ends are 1 or N x *shape, and alpha is N x 1."""

    start: Tensor
    step: Tensor

    def __init__(self, start: Any, end: Any) -> None:
        super().__init__()
        first, last = checks.finite("start", start), checks.finite("end", end)
        self.register_buffer("start", first)
        self.register_buffer("step", checks.broadcast("end", last.to(first), first.shape) - first)

    def forward(self, alpha: Tensor) -> Tensor:
        alpha = alpha.reshape(-1, *[1] * (self.start.ndim - 1))
        return self.start.to(alpha) + alpha * self.step.to(alpha)


class Clip(nn.Module):
    """Limits every value to [lo, hi]."""

    def __init__(self, lo: float = 0.0, hi: float = 1.0) -> None:
        super().__init__()
        self.layer = Clamp(*checks.span("clip", (lo, hi)))

    def forward(self, images: Tensor) -> Tensor:
        return self.layer(images)


class Encoder(nn.Module):
    """The whole map that is verified, from B x P parameters to B perturbed copies of one image.

    Attributes:
        region: The parameters' set, with its box `lower` and `upper`, `project` and `sample`.
    """

    def __init__(
        self,
        image: Any,
        perturbations: Perturbation | Sequence[Perturbation],
        clip: tuple[float, float] | None = (0.0, 1.0),
    ) -> None:
        super().__init__()
        self.spec = Spec(checks.finite("image", image)[None], None, perturbations, clip=clip)
        self.region = self.spec.pipeline(self.spec.images.device).region

    def forward(self, parameters: Tensor) -> Tensor:
        index = torch.zeros(len(parameters), dtype=torch.long, device=parameters.device)
        return self.spec.pipeline(parameters.device).apply(parameters, index)
