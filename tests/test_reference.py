"""The exact reference, and the search against it."""

import pytest
import torch
from torch import nn

import boundprop as bp

ACTIVATIONS = [nn.ReLU, nn.ReLU, lambda: nn.LeakyReLU(0.2), lambda: nn.Hardtanh(-0.3, 0.4)]


def tiny(seed, inputs, width=6):
    torch.manual_seed(seed)
    f = ACTIVATIONS[seed % len(ACTIVATIONS)]
    layers = nn.Linear(inputs, width), f(), nn.Linear(width, width), f(), nn.Linear(width, 3)
    net, x = nn.Sequential(*layers).eval(), torch.rand(1, inputs)
    return net, x, net(x).argmax(1)


def attained(net, minima, labels):
    y = net(minima.inputs.float()).double()
    return y.gather(1, labels[:, None])[:, 0] - y.scatter(1, labels[:, None], -torch.inf).amax(1)


def test_the_triangle_and_the_truth_on_a_case_worked_by_hand():
    """y = relu(x) - relu(x) on [-1, 3]. The triangles allow a gap of 3/4, at x = 0."""
    net = nn.Sequential(nn.Linear(1, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False)).eval()
    net[0].weight.data, net[2].weight.data = torch.ones(2, 1), torch.tensor([[1.0, -1.0]])
    spec = bp.Spec([[0.0]], None, bp.Box(-1, 3), bp.Linear([[([1], 0)]]), clip=None)
    assert bp.minima(net, spec, "lp").margin.item() == pytest.approx(-0.75)
    assert bp.minima(net, spec).margin.item() == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(
    "perturbations",
    [
        bp.Linf(0.05),
        bp.Fourier(bp.lowpass(2), 0.03, norm="box"),
        [bp.Light((0.9, 1.2)), bp.Cosine(bp.lowpass(2), 0.2)],
        [bp.Cosine(bp.lowpass(1), 0.2), bp.Linf(0.01)],
    ],
)
def test_the_minimum_is_attained_and_lies_above_the_bounds(perturbations):
    layers = nn.Conv2d(2, 1, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1, 3)
    net, images = nn.Sequential(*layers).eval(), torch.rand(2, 2, 6, 6)
    net[0].bias.data.fill_(0.5)
    labels = net(images).argmax(1)
    spec = bp.Spec(images, labels, perturbations)
    exact, relaxed = bp.minima(net, spec), bp.minima(net, spec, "lp")
    assert torch.allclose(attained(net, exact, labels), exact.margin, atol=1e-5)
    assert (bp.bounds(net, spec).lower <= relaxed.clauses + 1e-6).all()
    assert (relaxed.clauses <= exact.clauses + 1e-6).all()


@pytest.mark.parametrize("inputs", [3, 80], ids=["parameter splits", "neuron splits"])
@pytest.mark.parametrize("seed", range(6))
def test_the_search_agrees_with_the_milp(seed, inputs):
    """The threshold is put just below the true minimum, and then just above it."""
    net, x, _ = tiny(seed, inputs, width=4)
    rows = torch.randn(1 + seed // 3, 3)

    def spec(threshold):
        clause = [(row, -threshold) for row in rows]
        return bp.Spec(x, None, bp.Linf(2 / inputs**0.5), bp.Linear([clause]), clip=None)

    least = bp.minima(net, spec(0.0), domain="interval").margin.item()
    (safe,) = bp.verify(net, spec(least - 1e-3), attack=False)
    assert safe.status == "verified" and safe.margin <= 1e-3 + 1e-6
    assert bp.verify(net, spec(least + 1e-3))[0].status == "falsified"
    assert bp.verify(net, spec(least + 1e-3), attack=False, timeout=0.05)[0].status != "verified"


def test_refusals():
    net, x, label = tiny(0, 4)
    with pytest.raises(bp.SpecError, match="box of parameters"):
        bp.minima(net, bp.Spec(x, label, bp.L2(0.1)))
    with pytest.raises(bp.SpecError, match="method"):
        bp.minima(net, bp.Spec(x, label, bp.Linf(0.1)), "sdp")
    with pytest.raises(bp.UnsupportedError, match="Tanh"):
        bp.minima(nn.Sequential(net, nn.Tanh()).eval(), bp.Spec(x, label, bp.Linf(0.1)))
    with pytest.raises(bp.BoundpropError, match="HiGHS"):
        bp.minima(tiny(0, 4, 40)[0], bp.Spec(x, label, bp.Linf(1)), timeout=0)
