"""How far a set of coefficients reaches in pixels: the paper's four theorems, for any band.

With every radius 1, and d coefficients:

    Fourier, discs   max-norm   d, at the first pixel, where every wave is 1           (Theorem 1)
    Fourier, boxes   max-norm   the greatest 1-norm of a row of the lowered matrix
    Fourier, ball    2-norm     the matrix's 2-norm, which is sqrt(H W) on most bands  (Theorem 2)
    Cosine, ball     2-norm     1                                                      (Theorem 3)
    Cosine, boxes    max-norm   the greatest 1-norm of a row                           (Theorem 4)

Each reach comes as a lower and an upper bound, which are equal wherever it can be computed.
"""

import math

import torch
from torch import Tensor

from boundprop.regions.balls import ratio
from boundprop.specs.frequency.waves import CosineWaves, FourierWaves
from boundprop.specs.mapping import run

CHUNK = 2**20  # entries of the matrix that exist at one time
DENSE = 1024  # the most waves whose Gram matrix is formed
KRYLOV = 48  # the directions tried beyond that


def fourier_reach(waves: FourierWaves, norm: str) -> tuple[float, float]:
    pixels, merged = math.prod(waves.size), waves.multiplicity
    if norm == "amplitude":
        reach = float(len(waves.frequencies))
    elif norm == "box":
        step = max(1, CHUNK // len(waves))
        rows = (waves.matrix(slice(first, first + step)) for first in range(0, pixels, step))
        reach = max(float((chunk.abs() @ merged).max()) for chunk in rows)
    else:
        # Waves are orthogonal on the whole grid. A lone one's energy is half imaginary.
        reach = math.sqrt(math.prod(waves.grid) / (1 if waves.reals or waves.paired.any() else 2))
        if waves.grid != waves.size:
            return _cropped_norm(waves, reach)
    return reach, reach


def cosine_reach(waves: CosineWaves, norm: str) -> tuple[float, float]:
    down, along = waves.factors(*waves.axes)
    reach = 1.0 if norm == "l2" else float((down.abs() @ waves.mask.double() @ along.abs().T).max())
    return reach, reach


def _cropped_norm(waves: FourierWaves, whole: float) -> tuple[float, float]:
    """The 2-norm of the matrix, when the image is a corner of a grid on which it is `whole`.

    A wide band can put nearly all its energy in that corner, and Lanczos's method finds how.
    """
    scale, layers = waves.multiplicity.sqrt(), [*waves.synthesis(1), *waves.analysis(1)]

    def gram(rows: Tensor) -> Tensor:
        parts = (rows * scale)[:, None].split(max(1, CHUNK // math.prod(waves.size)))
        return torch.cat([run(layers, part)[:, 0] for part in parts]) * scale

    if len(waves) <= DENSE:
        exact = math.sqrt(torch.linalg.eigvalsh(gram(torch.ones_like(scale).diag()))[-1])
        return exact, exact
    basis = torch.randn(1, len(waves), generator=torch.Generator().manual_seed(0), device="cpu")
    basis = ratio(basis, basis.norm()).to(scale)
    for _ in range(KRYLOV):
        new = gram(basis[-1:])
        for _ in range(2):
            new = new - new @ basis.T @ basis
        basis = torch.cat([basis, ratio(new, new.norm())])
    basis = torch.linalg.qr(basis.T).Q.T
    return math.sqrt(torch.linalg.eigvalsh(gram(basis) @ basis.T)[-1]), whole
