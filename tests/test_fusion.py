"""A compiled formula gives what torch gives, and so do the bounds that are made of them."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import boundprop as bp
from boundprop.enclosure import Enclosure
from boundprop.fusion import fused
from boundprop.layers import ReLU

F32, F64 = torch.float32, torch.float64
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1 / 3, 1e-40, -1e-320, 3e38, -1e300, math.inf, -math.inf]
FORMULAS = {
    "add": lambda a, b, s: a + b + s,
    "subtract": lambda a, b, s: (s - a) - (b - 0.1),
    "multiply and add": lambda a, b, s: a * b + s * a,
    "divide": lambda a, b, s: a / b / s,
    "floats first": lambda a, b, s: (1 - s / 3) * a + b,
    "extremes": lambda a, b, s: (torch.maximum(a, b), torch.minimum(a, b)),
    "clamps": lambda a, b, s: ((a + b).clamp(-1.0, s), (a - b).relu(), (a * b).clamp_max(0)),
    "signs": lambda a, b, s: ((-a).abs() * b.round(), (a - b).sign()),
    "choices": lambda a, b, s: torch.where(
        (a < b) & (a > 0) | (b <= s) | a.isnan() | (a == b), a, 2.0
    ),
    "casts": lambda a, b, s: ((a + b).to(F32) * s, (a > b).to(F64), a.to(F64) + b.detach()),
}


def listed(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("dtypes", [(F32, F32), (F64, F64), (F32, F64)], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_every_primitive_rounds_as_torch_does(name, dtypes):
    torch.manual_seed(0)
    pairs = torch.tensor(list(itertools.product([*SPECIAL, math.nan], repeat=2)), dtype=F64)
    pairs = torch.cat([pairs, torch.randn(207, 2, dtype=F64)]).T
    a, b = (x.to(dtype).view(13, -1) for x, dtype in zip(pairs, dtypes, strict=True))
    found, wanted = (listed(f(a, b, 0.7)) for f in (fused(FORMULAS[name]), FORMULAS[name]))
    torch.testing.assert_close(found, wanted, equal_nan=True, rtol=0, atol=0)


def mixed(a, b):
    y = torch.maximum(a * b, (a / (1 + b.abs())).relu() - 0.1) * a.detach()
    return y, (y * a).sum(0), (y - b).sum(1), y.sum(-1)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 3, 21), (5, 1, 21)],
        [(1, 3, 8), (5, 3, 1)],
        [(7, 3, 1003), (1003,)],
        [(4, 1, 1), ()],
        [(1, 1, 1), (1, 1, 1)],
        [(2, 9, 1), (2, 1, 1)],
        [(2, 3, 4, 5), (1, 3, 1, 5)],
        [(2, 0, 4), (1, 1, 4)],
    ],
    ids=str,
)
def test_broadcasts_sums_and_gradients_match(shapes, threads):
    torch.manual_seed(0)
    a, b = (torch.randn(shape, dtype=F64, requires_grad=True) for shape in shapes)

    def with_gradients(formula):
        results = formula(a.mT.contiguous().mT, b)
        loss = sum(y.square().sum() for y in results[1:])
        first = torch.autograd.grad(loss, (a, b), create_graph=True)
        return results, first, torch.autograd.grad(first[0].sum(), a)

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(with_gradients(fused(mixed)), with_gradients(mixed))
    finally:
        torch.set_num_threads(before)


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = torch.tensor([1 + 2j]).conj().imag
    assert fused(lambda x: x + 1)(x).item() == -1


@pytest.mark.parametrize(
    ("formula", "message"),
    [(lambda x: x if x > 0 else -x, "cannot branch"), (lambda x: x > 0, "not a mask")],
)
def test_what_cannot_be_compiled_is_refused(formula, message):
    with pytest.raises(TypeError, match=message):
        fused(formula)(torch.ones(1))


def test_a_gradient_of_zeros_needs_no_memory():
    x = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(fused(lambda x: x * x)(x).sgn().sum(), x)[0].tolist() == [0, 0, 0]


def test_a_forward_derivative_is_kept():
    with forward_ad.dual_level():
        y = fused(lambda x: x * x)(forward_ad.make_dual(torch.tensor([3.0]), torch.ones(1)))
        assert forward_ad.unpack_dual(y).tangent.item() == 6


def test_a_subclass_does_not_share_compiled_code():
    class Shifted(ReLU):
        def interval(self, lower, upper):
            return tuple(end + self.shift for end in super().interval(lower, upper))

    x = Enclosure.between(torch.zeros(1, 1), torch.ones(1, 1), torch.zeros(1, 0))
    for shift in 1.0, 2.0:
        (layer := Shifted()).shift = shift
        assert x.through(layer).centre.item() == pytest.approx(0.5 + shift)


@pytest.mark.parametrize(
    "domain", ["interval", "forward", "crown", bp.Crown("forward"), bp.Crown("pair")], ids=str
)
@pytest.mark.parametrize(
    "change", [bp.Linf(0.01), bp.Fourier(bp.lowpass(2), pixel_eps=0.05), bp.Rotate(-1, 1)], ids=repr
)
def test_bounds_are_the_same_as_written(domain, change, as_written):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Hardtanh(0, 0.1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(36, 8), nn.Sigmoid(), nn.Linear(8, 3))
    spec = bp.Spec(torch.rand(3, 2, 7, 7), [0, 1, 2], change)

    def with_gradients():
        found = bp.bounds(model, spec, domain)
        return (
            found.lower,
            found.upper,
            torch.autograd.grad(found.lower.sum(), [*model.parameters()]),
        )

    compiled = with_gradients()
    as_written()
    torch.testing.assert_close(compiled, with_gradients(), rtol=1e-4, atol=1e-5)
