"""The contract of an activation: its lines hold, touch, and survive extreme input.

The oracle is each function written again in 60-digit arithmetic. Floats convert to it exactly.
"""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from mpmath import mpf

import boundprop as bp
from boundprop.layers import (
    ELU,
    GELU,
    Clamp,
    Hardswish,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
)


class Softsign(bp.Smooth):
    """A user's own curve."""

    knots = (0.0,)

    def __call__(self, z):
        return z / (1 + z.abs())

    def derivative(self, z):
        return (1 + z.abs()) ** -2


class Shrink(bp.PiecewiseLinear):
    """A user's own kinks, concave and then convex."""

    breakpoints = (-0.3, 0.3)

    def __call__(self, z):
        return F.softshrink(z, 0.3)


def logistic(z):
    return 1 / (1 + mpmath.exp(-max(min(z, 2000), -2000)))


def gelu(z):
    return z * mpmath.ncdf(max(min(z, 60), -60))


def gelu_tanh(z):
    return z * logistic(mpmath.sqrt(8 / mpmath.pi) * (z + mpf("0.044715") * z**3))


def leaky(slope):
    return LeakyReLU(slope), lambda z: F.leaky_relu(z, slope), lambda z: z if z > 0 else slope * z


def clamp(low, high):
    def library(z):
        return z.maximum(z.new_tensor(low)).minimum(z.new_tensor(high))

    return Clamp(low, high), library, lambda z: mpf(min(max(z, low), high))


def elu(alpha):
    def exact(z):
        return z if z > 0 else alpha * mpmath.expm1(max(z, -2000))

    return ELU(alpha), lambda z: F.elu(z, alpha), exact


def softplus(beta, threshold):
    def exact(z):
        if beta * z > threshold:
            return z
        return (max(beta * z, 0) - mpmath.log(logistic(abs(beta * z)))) / beta

    return Softplus(beta, threshold), lambda z: F.softplus(z, beta, threshold), exact


# The layer, torch's own function, and the oracle.
CASES = {
    "relu": (ReLU(), F.relu, lambda z: max(z, 0)),
    "leaky": leaky(0.01),
    "abs": leaky(-1.0),
    "leaky-concave": leaky(2.7),
    "clip": clamp(0.0, 1.0),
    "clamp-inexact": clamp(0.1, 0.7),
    "clamp-above": clamp(-math.inf, -0.3),
    "clamp-far": clamp(-1e12, 1e3),
    "clamp-crossed": clamp(2.0, 1.0),
    "clamp-none": clamp(-math.inf, math.inf),
    "sigmoid": (Sigmoid(), torch.sigmoid, logistic),
    "tanh": (Tanh(), torch.tanh, lambda z: 2 * logistic(2 * z) - 1),
    "elu": elu(1.0),
    "elu-kinked": elu(3.0),
    "elu-negative": elu(-0.5),
    "elu-flat": elu(0.0),
    "softplus": softplus(1.0, 20.0),
    "softplus-jump": softplus(3.0, 1.0),
    "softplus-negative": softplus(-0.7, 2.0),
    "softplus-endless": softplus(1.0, math.inf),
    "gelu": (GELU(), F.gelu, gelu),
    "gelu-tanh": (GELU("tanh"), lambda z: F.gelu(z, approximate="tanh"), gelu_tanh),
    "silu": (SiLU(), F.silu, lambda z: z * logistic(z)),
    "hardswish": (Hardswish(), F.hardswish, lambda z: z * min(max(z + 3, 0), 6) / 6),
    "own-curve": (Softsign(), F.softsign, lambda z: z / (1 + abs(z))),
    "own-kinks": (Shrink(), Shrink(), lambda z: z - min(max(z, -0.3), 0.3)),
}
JUMPS = {"softplus-jump", "softplus-negative"}
every = pytest.mark.parametrize("name", CASES)
formats = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])


def corners(layer):
    return [0.0, *layer.breakpoints, *getattr(layer, "knots", ())]


def signed(count, least, most):
    """Numbers of either sign, from 10^least to 10^most."""
    sizes = 10 ** torch.empty(count, dtype=torch.float64).uniform_(least, most)
    return sizes * torch.randn(count).sign()


def awkward(layer, count, dtype):
    """Intervals that are ordinary, narrow, empty of width, around a kink, subnormal and huge."""
    anchors = torch.tensor(corners(layer), dtype=torch.float64)
    kink = anchors[torch.randint(len(anchors), (count,))]
    start = signed(count, -2, 1.5)
    pairs = [
        (start, signed(count, -2, 1.5)),
        (start, start + signed(count, -16, -1)),
        (start, start),
        (kink + signed(count, -17, -4), kink + signed(count, -17, 0)),
        (kink, kink + signed(count, -9, 1)),
        (signed(count, -46, 37), signed(count, -46, 37)),
        (signed(count, -46, -35), signed(count, -46, -35)),
    ]
    a, b = (torch.cat(ends).to(dtype) for ends in zip(*pairs, strict=True))
    return a.minimum(b), a.maximum(b)


def ordinary(count=300):
    lower = 3 * torch.randn(count, dtype=torch.float64)
    return lower, lower + 8 * torch.rand(count, dtype=torch.float64) ** 2 + 0.05


def grid(layer, lower, upper, steps):
    """Even points of each interval, and its kinks with their neighbours, in float64."""
    lower, upper = lower.double(), upper.double()
    share = torch.linspace(0, 1, steps, dtype=torch.float64)[:, None]
    kinks = [math.nextafter(k, to) for k in corners(layer) for to in (-math.inf, k, math.inf)]
    kinks += [k + step for k in corners(layer) for step in (-1e-12, 1e-12)]
    kinks = torch.tensor(kinks, dtype=torch.float64)[:, None].expand(-1, len(lower))
    return torch.cat([torch.lerp(lower, upper, share), kinks]).clamp(lower, upper)


def claims(layer, lower, upper):
    """Every bound of the layer as (side, slope, offset, extra), which claims that
    side (f(z) - slope z - offset) + extra >= 0."""
    zero, slope = torch.zeros_like(lower), signed(len(lower), -3, 0.5).to(lower.dtype)
    pairs = [
        layer.relax(lower, upper),
        layer.relax(lower, upper, torch.rand_like(lower).mul(1.4).sub(0.2).clamp(0, 1)),
        [(zero, end) for end in layer.interval(lower, upper)],
        [(slope, end) for end in layer.offsets(lower, upper, slope)],
    ]
    band = layer.band(lower, upper)
    made = [(side, *band) for side in (1, -1)]
    for below, above in pairs:
        made += [(1, below[0], below[1] + zero, zero), (-1, above[0], above[1] + zero, zero)]
    return made


@every
@formats
def test_the_value_is_torchs(name, dtype):
    layer, library, _ = CASES[name]
    z = torch.linspace(-30, 30, 1001, dtype=dtype)
    tolerance = 20 * torch.finfo(dtype).eps
    torch.testing.assert_close(layer(z), library(z), rtol=tolerance, atol=tolerance)


@every
@formats
def test_bounds_hold_in_exact_arithmetic(name, dtype):
    layer, _, exact = CASES[name]
    lower, upper = awkward(layer, 12, dtype)
    z = grid(layer, lower, upper, 200)
    underflow = torch.finfo(dtype).tiny if name == "relu" else 0
    for side, slope, offset, extra in claims(layer, lower, upper):
        assert torch.stack([slope, offset, extra]).isfinite().all()
        worst = z.gather(0, (side * (layer(z) - slope * z)).argmin(0, keepdim=True))[0]
        rows = torch.stack([worst, slope, offset, extra], 1).tolist()
        with mpmath.workdps(60):
            for point, s, b, e in ([mpf(number) for number in row] for row in rows):
                assert side * (exact(point) - s * point - b) + e >= -underflow, (point, s, b)


@every
def test_float32_bounds_hold_on_many_intervals(name):
    layer = CASES[name][0]
    lower, upper = awkward(layer, 400, torch.float32)
    z = grid(layer, lower, upper, 25)
    value = layer(z)
    doubt = 1e-15 * value.abs() + 1e-44
    for side, slope, offset, extra in claims(layer, lower, upper):
        assert (side * (value - slope * z - offset) + extra >= -doubt).all()


@pytest.mark.parametrize("name", ["relu", "clip", "abs", "sigmoid", "gelu"])
def test_a_width_that_overflows_gives_no_false_bound(name):
    layer = CASES[name][0]
    lower, upper = torch.tensor([[-3e38, -3e38, -1e-8, -3e38], [3e38, 1e-8, 3e38, 1e38]])
    z = grid(layer, lower, upper, 9)
    for side, slope, offset, extra in claims(layer, lower, upper):
        assert not (side * (layer(z) - slope * z - offset) + extra < 0).any()


@every
def test_every_line_touches(name):
    layer = CASES[name][0]
    lower, upper = ordinary()
    z = grid(layer, lower, upper, 1000)
    value = layer(z)
    for k, (side, slope, offset, extra) in enumerate(claims(layer, lower, upper)):
        if name not in JUMPS or k not in (6, 7):  # `interval` pays for a jump in full
            assert (side * (value - slope * z - offset) + extra).amin(0).max() < 1e-4


@pytest.mark.parametrize("name", sorted(set(CASES) - JUMPS))
def test_default_lines_have_the_least_area(name):
    """No slope gives a line that is closer to the function at the middle of the interval."""
    layer = CASES[name][0]
    lower, upper = ordinary(60)
    middle = (lower + upper) / 2
    slopes = torch.linspace(-1.2, 3.2, 441, dtype=torch.float64)[:, None]
    least, most = layer.offsets(lower, upper, slopes)
    below, above = layer.relax(lower, upper)
    assert (below.slope * middle + below.offset > (slopes * middle + least).amax(0) - 1e-4).all()
    assert (above.slope * middle + above.offset < (slopes * middle + most).amin(0) + 1e-4).all()


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "elu", "softplus", "gelu", "silu"])
def test_bands_shrink_quadratically(name):
    layer = CASES[name][0]
    centre = torch.linspace(-6, 6, 241, dtype=torch.float64)
    for radius in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5):
        assert layer.band(centre - radius, centre + radius).half.max() < 0.3 * radius**2


@pytest.mark.parametrize("name", ["relu", "clip", "leaky", "abs"])
def test_a_stable_neuron_gets_its_own_slope(name):
    layer = CASES[name][0]
    lower, upper = torch.tensor([[-0.7, 0.3], [-0.6999, 0.3001]])
    own = layer(torch.tensor([-1.0, 1.0])) * torch.tensor([-1.0, 1.0])
    assert not layer.unstable(lower, upper).any()
    for line in (*layer.relax(lower, upper), *layer.relax(lower, upper, torch.rand(2))):
        assert torch.equal(line.slope, own)
    assert torch.equal(layer.band(lower, upper).slope, own)


@every
def test_nan_stays_nan(name):
    layer = CASES[name][0]
    lower, upper = torch.tensor([[math.nan, -1.0, math.nan], [1.0, math.nan, math.nan]])
    least, most = layer.interval(lower, upper)
    assert (least + most).isnan().all()
    assert sum(layer.band(lower, upper)).isnan().all()
    for line in layer.relax(lower, upper):
        assert sum(line).isnan().all()


@every
def test_gradients_are_finite(name):
    layer = CASES[name][0]
    lower, upper = awkward(layer, 30, torch.float32)
    usual = (torch.maximum(-lower, upper) < 1e6) & ((upper - lower > 1e-15) | (lower == upper))
    ends = [end[usual].requires_grad_() for end in (lower, upper)]
    total = sum(part.sum() for claim in claims(layer, *ends) for part in claim[1:])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(total, ends))


@pytest.mark.parametrize("name", ["relu", "clip", "leaky", "sigmoid", "elu", "gelu", "hardswish"])
def test_gradients_are_those_of_the_lines(name):
    layer = CASES[name][0]

    def at_a_point(lower, upper, alpha):
        below, above = layer.relax(lower, upper, alpha)
        return sum(below) - 2 * sum(above) + layer.band(lower, upper).half

    inputs = [x.requires_grad_() for x in (*ordinary(40), torch.rand(40, dtype=torch.float64))]
    gradients = torch.autograd.grad(at_a_point(*inputs).sum(), inputs)
    for k, gradient in enumerate(gradients):
        ahead, behind = (
            at_a_point(*(x.detach() + step * (i == k) for i, x in enumerate(inputs)))
            for step in (1e-5, -1e-5)
        )
        torch.testing.assert_close(gradient, (ahead - behind) / 2e-5, atol=0.02, rtol=0.02)


@every
def test_execution_error_covers_torchs_float32(name):
    layer, library, _ = CASES[name]
    z = torch.cat([signed(3000, -6, 3), torch.tensor(corners(layer), dtype=torch.float64)])
    error = layer.execution_error(z.float(), z.float(), torch.float32)
    stray = (library(z.float()) - layer(z)).abs()
    assert ((stray <= error) | error.isinf()).all()
    assert error[z.abs() < 50].isfinite().all()


@pytest.mark.parametrize("name", [n for n in CASES if isinstance(CASES[n][0], bp.Smooth)])
def test_the_declared_shape_is_true(name):
    layer = CASES[name][0]
    z = torch.linspace(-25.001, 25.002, 20001, dtype=torch.float64, requires_grad=True)
    slope = layer.derivative(z)
    torch.testing.assert_close(slope, torch.autograd.grad(layer(z).sum(), z)[0])
    piece = torch.bucketize(z.detach(), torch.tensor(layer.knots, dtype=torch.float64))
    for k in piece.unique():
        bend = slope[piece == k].diff()
        assert (bend >= -1e-15).all() or (bend <= 1e-15).all()
    assert not layer.increasing or (slope >= 0).all()


def test_a_wrong_stationary_point_costs_only_tightness():
    class Careless(Sigmoid):
        def stationary(self, slope, piece):
            return 5 * torch.randn_like(slope)

    lower, upper = ordinary()
    z = grid(Careless(), lower, upper, 200)
    for side, slope, offset, extra in claims(Careless(), lower, upper):
        assert (side * (z.sigmoid() - slope * z - offset) + extra >= 0).all()


def test_prelu_has_a_slope_for_each_channel():
    slopes = torch.tensor([0.25, -0.5, 3.0])
    lower = torch.randn(4, 5, 5, 3) - 0.5
    upper, alpha = lower + torch.rand_like(lower), torch.rand_like(lower)
    together = LeakyReLU(slopes).relax(lower, upper, alpha)
    for c, slope in enumerate(slopes.tolist()):
        alone = LeakyReLU(slope).relax(lower[..., c], upper[..., c], alpha[..., c])
        for both, one in zip(together, alone, strict=True):
            torch.testing.assert_close([part[..., c] for part in both], list(one))


@pytest.mark.parametrize("make", [lambda: Softplus(0.0), lambda: GELU("sigmoid")])
def test_an_undefined_activation_is_refused(make):
    with pytest.raises(bp.ModelError, match=r"beta=0.0|'sigmoid'"):
        make()
