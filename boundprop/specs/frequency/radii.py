"""How far a set of coefficients reaches in pixels: the paper's four theorems, for any band.

With every radius 1, and d coefficients:

    Fourier, discs   max-norm   d, at the first pixel, where every wave is 1           (Theorem 1)
    Fourier, boxes   max-norm   the greatest 1-norm of a row of the lowered matrix
    Fourier, ball    2-norm     the matrix's 2-norm, which is sqrt(H W) on most bands  (Theorem 2)
    Cosine, ball     2-norm     1                                                      (Theorem 3)
    Cosine, boxes    max-norm   the greatest 1-norm of a row                           (Theorem 4)
"""

import math

import numpy as np
import torch
from torch import Tensor

from boundprop.specs.frequency.waves import CosineWaves, FourierWaves, Waves
from boundprop.specs.mapping import run
from boundprop.specs.perturbation import NARROW

CHUNK = 2**20  # entries of the matrix that exist at one time


def fourier_reach(waves: FourierWaves, norm: str) -> float:
    if norm == "amplitude":
        return len(waves.frequencies)
    merged = waves.multiplicity
    if norm == "box":
        pixels, step = math.prod(waves.size), max(1, CHUNK // len(waves))
        rows = (waves.matrix(slice(first, first + step)) for first in range(0, pixels, step))
        return max(float((chunk.abs() @ merged).max()) for chunk in rows)
    if waves.grid != waves.size:
        return _two_norm(waves, merged.sqrt())
    # The waves are orthogonal, and a lone frequency puts half its energy in the imaginary part.
    return math.sqrt(math.prod(waves.size) / (1 if waves.reals or waves.paired.any() else 2))


def cosine_reach(waves: CosineWaves, norm: str) -> float:
    if norm == "l2":
        return 1.0
    down, along = waves.factors(*waves.axes)
    return float((down.abs() @ waves.mask.double() @ along.abs().T).max())


def _two_norm(waves: Waves, scale: Tensor) -> float:
    """The greatest singular value of the matrix with its columns scaled."""
    if len(waves) <= NARROW:
        return float(torch.linalg.matrix_norm(waves.matrix() * scale, 2))
    from scipy.sparse.linalg import LinearOperator, eigsh

    layers = [*waves.synthesis(1), *waves.analysis(1)]

    def gram(weights: np.ndarray) -> np.ndarray:
        scaled = torch.from_numpy(weights).to(scale).view(1, 1, -1) * scale
        return (run(layers, scaled) * scale).flatten().cpu().numpy()

    operator = LinearOperator((len(waves), len(waves)), gram, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(len(waves))
    return math.sqrt(eigsh(operator, 1, which="LA", v0=start, return_eigenvectors=False)[0])
