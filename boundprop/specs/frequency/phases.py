"""The phases of Fourier coefficients that are too small for float64 to tell.

Floats are integers times a power of two, so a coefficient of order M is P(w), for an integer
polynomial P and a primitive M-th root of unity w. The multiples of its frequency that are coprime
to M give P at the other primitive roots. P is 0 at one of them only if it is 0 at all, that is, if

    P(z) times the product of z^(M / p) - 1 over the primes p that divide M

is a multiple of z^M - 1. Otherwise enough bits find its phase.
"""

import math
from functools import lru_cache

import numpy as np

ACCURACY = 60  # bits


def exact_phases(plane: np.ndarray, frequencies: list[tuple[int, int]]) -> list[complex]:
    """X / |X| at frequencies (k, l) of an H x W plane, right to rounding, and 1 where X is 0."""
    height, width = plane.shape
    pixels, turn = _integers(plane), math.lcm(height, width)
    m, n = np.indices(plane.shape)
    keys = [(row % height, column % width) for row, column in frequencies]
    wanted, found = set(keys), {}
    for row, column in keys:
        if (row, column) in found:
            continue
        steps = row * turn // height, column * turn // width
        order = turn // math.gcd(turn, *steps)
        polynomial = np.zeros(order, dtype=object)
        np.add.at(polynomial, (m * steps[0] + n * steps[1]) // (turn // order) % order, pixels)
        zero = _vanishes(polynomial)
        for power in range(1, order + 1):
            key = power * row % height, power * column % width
            if key in wanted and math.gcd(power, order) == 1:
                found[key] = 1 + 0j if zero else _phase(polynomial, power)
    return [found[key] for key in keys]


def _integers(plane: np.ndarray) -> np.ndarray:
    """Python integers in exact proportion to the floats."""
    mantissa, exponent = np.frexp(plane)
    digits = np.ldexp(mantissa, 53).astype(np.int64).astype(object)
    return digits << (exponent - exponent.min()).astype(object)


def _vanishes(polynomial: np.ndarray) -> bool:
    order = remaining = len(polynomial)
    for prime in range(2, order + 1):
        if remaining % prime == 0:
            polynomial = np.roll(polynomial, order // prime) - polynomial
            remaining //= math.gcd(remaining, prime**order)
    return not any(polynomial)


def _phase(polynomial: np.ndarray, power: int) -> complex:
    """The phase of P at exp(-2 pi i power / M), where it is not 0."""
    order, bits = len(polynomial), 4 * ACCURACY
    doubt = sum(map(abs, polynomial)) << ACCURACY
    while True:
        real, imaginary = _roots(order, bits)[:, np.arange(order) * power % order] @ polynomial
        if (size := max(abs(real), abs(imaginary))) > doubt:
            value = complex(real / size, imaginary / size)
            return value / abs(value)
        bits *= 2


@lru_cache(maxsize=64)
def _roots(order: int, bits: int) -> np.ndarray:
    """The parts of 2^bits exp(-2 pi i j / order), as 2 x order integers, each off by under 2."""
    import mpmath

    context = mpmath.mp.clone()
    context.prec = bits + ACCURACY
    roots = [context.expjpi(context.mpf(-2 * j) / order) * 2**bits for j in range(order)]
    return np.array([[int(root.real), int(root.imag)] for root in roots], dtype=object).T
