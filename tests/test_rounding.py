"""Directed rounding and the arithmetic of enclosures, against exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from soundness.exact import rational

from boundprop.enclosure import Enclosure, of_parameters
from boundprop.layers import Clamp, Dense, LeakyReLU, ReLU
from boundprop.regions import Cell, Hyperbox
from boundprop.rounding import (
    gamma,
    proved,
    round_down,
    round_up,
    standard_arithmetic,
    sum_down,
    sum_up,
)

F32, F64 = torch.float32, torch.float64
precisions = pytest.mark.parametrize(
    ("centre", "dtype"), [(F32, F32), (F64, F32), (F64, F64)], ids=["f32", "mixed", "f64"]
)
formats = pytest.mark.parametrize("dtype", [F32, F64], ids=["f32", "f64"])


def numbers(*shape, least=-3, most=3):
    return torch.randn(shape, dtype=F64) * 10 ** torch.empty(shape, dtype=F64).uniform_(least, most)


def neighbour(x, towards):
    return torch.nextafter(x, x.new_tensor(towards))


def form(centre, dtype, radius, span=(-3, 3)):
    """An enclosure of 60 values whose parts have unrelated sizes."""
    least, most = span
    generators = numbers(1, radius.shape[1], 60, least=least - 8, most=most).to(dtype)
    error = numbers(1, 60, least=least - 16, most=most).abs().to(dtype)
    values = numbers(1, 60, least=least, most=most).to(centre)
    return Enclosure(values, generators, error + math.sqrt(torch.finfo(dtype).tiny), radius)


def corners(radius):
    ends = [(-r, 0, r) for r in rational(radius[0])]
    return [np.array(t, dtype=object) for t in itertools.product(*ends)]


def ends(x, t):
    """The least and the greatest values that `x` allows at the offset `t`."""
    middle = rational(x.centre[0]) + t @ rational(x.generators[0])
    return middle - rational(x.error[0]), middle + rational(x.error[0])


def holds(x, t, values):
    least, most = ends(x, t)
    return ((least <= values) & (values <= most)).all()


def test_directed_casts_give_the_adjacent_floats():
    x = torch.cat([numbers(500, least=-50, most=37), torch.tensor([0.0, 0.5, 0.1], dtype=F64)])
    down, up = round_down(x, F32), round_up(x, F32)
    assert ((down <= x) & (neighbour(down, math.inf) > x)).all()
    assert ((up >= x) & (neighbour(up, -math.inf) < x)).all()


def test_directed_casts_past_the_largest_float():
    x, largest = torch.tensor([1e300, -1e300], dtype=F64), torch.finfo(F32).max
    assert round_down(x, F32).tolist() == [largest, -math.inf]
    assert round_up(x, F32).tolist() == [math.inf, -largest]


@formats
def test_directed_sums_give_the_adjacent_floats(dtype):
    a, b = numbers(2, 400, least=-12, most=12).to(dtype)
    exact, down, up = rational(a) + rational(b), sum_down(a, b), sum_up(a, b)
    assert ((rational(down) <= exact) & (rational(neighbour(down, math.inf)) > exact)).all()
    assert ((rational(up) >= exact) & (rational(neighbour(up, -math.inf)) < exact)).all()


def test_gamma_covers_the_worst_sum():
    """Added one by one to 1, every half ulp is lost."""
    terms = np.array([1.0] + [2.0**-24] * 999, dtype=np.float32)
    exact = 1 + Fraction(999, 2**24)
    lost = exact - Fraction(float(terms.cumsum()[-1]))
    assert 0.99 * gamma(1000, F32) < lost <= gamma(1000, F32) * exact
    assert gamma(2**24, F32) == math.inf


def test_nan_and_overflow_prove_nothing():
    bounds = proved(torch.tensor([math.nan, math.inf, -math.inf, 2.0]))
    assert bounds.tolist() == [-math.inf, -math.inf, -math.inf, 2.0]


def test_standard_arithmetic_restores_the_callers_settings():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"):
            with pytest.raises(KeyError), standard_arithmetic():
                inside = matmul.fp32_precision, (torch.eye(2) @ torch.eye(2)).dtype
                raise KeyError
            assert torch.is_autocast_enabled("cpu")
        assert inside == ("ieee", F32)
        assert matmul.fp32_precision == "bf16"
    finally:
        matmul.fp32_precision = before


@precisions
@pytest.mark.parametrize("d", [0, 1, 2])
def test_bounds_hold_the_enclosure(centre, dtype, d):
    x = form(centre, dtype, torch.rand(1, d, dtype=dtype))
    lower, upper = (rational(end[0]) for end in x.bounds())
    for t in corners(x.radius):
        least, most = ends(x, t)
        assert ((lower <= least) & (most <= upper)).all()


@formats
@pytest.mark.parametrize("span", [(-3, 3), (-30, -15), (5, 15)])
@pytest.mark.parametrize("operation", ["__add__", "__sub__", "__mul__"])
def test_arithmetic_holds_every_result(dtype, span, operation):
    radius = torch.rand(1, 2, dtype=dtype)
    x, y = form(dtype, dtype, radius, span), form(dtype, dtype, radius, span)
    result = getattr(x, operation)(y)
    for t in corners(radius)[::2]:
        for a, b in itertools.product(ends(x, t), ends(y, t)):
            assert holds(result, t, getattr(a, operation)(b))


@precisions
@pytest.mark.parametrize("d", [0, 2])
@pytest.mark.parametrize(
    ("layer", "exact"),
    [
        (ReLU(), lambda z: np.maximum(z, 0)),
        (LeakyReLU(0.1), lambda z: np.maximum(z, z * Fraction(0.1))),
        (Clamp(0, 1), lambda z: np.minimum(np.maximum(z, 0), 1)),
        (Clamp(0.1, 0.7), lambda z: np.minimum(np.maximum(z, Fraction(0.1)), Fraction(0.7))),
    ],
    ids=["relu", "leaky", "clip", "clamp"],
)
def test_an_activation_holds_every_result(centre, dtype, d, layer, exact):
    for span in [(-2, 1), (-40, 20)]:
        x = form(centre, dtype, torch.rand(1, d, dtype=dtype), span)
        result = x.through(layer)
        for t in corners(x.radius):
            assert all(holds(result, t, exact(end)) for end in ends(x, t))


def test_narrowing_holds_the_wider_form():
    x = form(F64, F64, torch.rand(1, 2, dtype=F64), (-45, 5))
    narrow = x.to(F32)
    assert (narrow.radius >= x.radius).all()
    assert all(holds(narrow, t, end) for t in corners(x.radius) for end in ends(x, t))


def test_constants_and_intervals_are_rounded_outward():
    a, b = numbers(2, 1, 200, least=-45, most=30)
    none, t = torch.zeros(1, 0), np.array([], dtype=object)
    assert holds(Enclosure.constant(a, none), t, rational(a[0]))
    lower, upper = a.minimum(b).float(), a.maximum(b).float()
    between = Enclosure.between(lower, upper, none)
    assert holds(between, t, rational(lower[0])) and holds(between, t, rational(upper[0]))


def test_a_float64_centre_keeps_a_cancellation_small():
    layer = Dense(torch.ones(1, 2, dtype=F64))
    values, zero = torch.tensor([[2.0**24 + 0.25, -(2.0**24)]], dtype=F64), torch.zeros(1, 2)
    lower, upper = Enclosure.within(values, zero, zero[:, :0]).through(layer).bounds()
    assert 0.25 - 1e-6 < lower <= 0.25 <= upper < 0.25 + 1e-6


@pytest.mark.parametrize(
    ("low", "high", "weights"),
    [(3 * 2.0**-149, 3 * 2.0**-149, [1e38 / 3]), (-1e38, 1e38, [1e-19, 5e-27])],
    ids=["a subnormal input", "a generator that underflows"],
)
def test_extreme_parameters_do_not_escape_the_floor(low, high, weights):
    lower, upper = torch.tensor([[low]], dtype=F64), torch.tensor([[high]], dtype=F64)
    cell = Cell.covering(Hyperbox(lower, upper), lower, upper, F32, F32)
    x, value = of_parameters(cell.centre, 0, cell.radius), Fraction(high)
    for weight in weights:
        x, value = x.through(Dense(torch.tensor([[weight]], dtype=F64))), value * Fraction(weight)
    strayed = abs(value - Fraction(x.centre.item()))
    assert not strayed > x.deviation.item() * (1 + gamma(2, F32))
