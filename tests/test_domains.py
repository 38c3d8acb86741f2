"""The domains are as tight as the textbook's, not merely sound."""

import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.domains import Boxes, Graph, Request, in_chunks
from boundprop.layers import Conv
from boundprop.rounding import Precision
from boundprop.specs.task import Task

DOMAINS = [
    "interval",
    "forward",
    "deeppoly",
    "crown",
    *map(bp.Crown, ("interval", "forward", "pair")),
]


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(3 * 7 * 6, 8), nn.ReLU(), nn.Linear(8, 3)),
    ).double()


def textbook_deeppoly(model, x, eps, rows):
    """Dense matrices, every neuron substituted back, met with intervals."""
    maps, value, block = [], x, []
    for layer in [*model, nn.ReLU()]:
        if isinstance(layer, nn.ReLU):
            linear, zero = nn.Sequential(*block), torch.zeros_like(value)
            weight = torch.autograd.functional.jacobian(linear, zero).view(-1, zero.numel())
            value, block = linear(zero), []
            maps.append((weight, value.flatten()))
        else:
            block.append(layer)
    box, lines = ((x - eps).flatten(), (x + eps).flatten()), []

    def least(a, depth):
        total = 0
        for k in reversed(range(depth + 1)):
            total, a = total + a @ maps[k][1], a @ maps[k][0]
            if k:
                below, above, offset = lines[k - 1]
                total = total + a.clamp_max(0) @ offset
                a = a.relu() * below + a.clamp_max(0) * above
        return total + a.relu() @ box[0] + a.clamp_max(0) @ box[1]

    lower, upper = box
    for k, (weight, bias) in enumerate(maps[:-1]):
        centre, radius = weight @ (lower + upper) / 2 + bias, weight.abs() @ (upper - lower) / 2
        identity = torch.eye(len(bias), dtype=x.dtype)
        lower = torch.maximum(least(identity, k), centre - radius)
        upper = torch.minimum(-least(-identity, k), centre + radius)
        above = upper.relu() / (upper.relu() - lower.clamp_max(0))
        lines.append((above.round(), above, -above * lower.clamp_max(0)))
        lower, upper = lower.relu(), upper.relu()
    return least(rows, len(maps) - 1)


@pytest.mark.parametrize("domain", ["deeppoly", "crown"])
def test_windows_and_screening_lose_nothing_against_dense_deeppoly(domain):
    model, x = convolutional(), torch.rand(1, 2, 14, 12).double()
    rows = torch.tensor([[1.0, -1, 0], [1, 0, -1]]).double()
    spec = bp.Spec(x, [0], bp.Linf(0.01), clip=None)
    found = bp.bounds(bp.load(model, x.shape[1:]), spec, domain)
    torch.testing.assert_close(found.lower[0], textbook_deeppoly(model, x, 0.01, rows))
    torch.testing.assert_close(found.upper[0], -textbook_deeppoly(model, x, 0.01, -rows))


@pytest.mark.parametrize("domain", DOMAINS)
def test_one_product_is_bounded_exactly(domain):
    model, x = nn.Linear(100, 2).double(), torch.rand(3, 100).double()
    found = bp.bounds(model, bp.Spec(x, [0, 0, 0], bp.Linf(0.1), clip=None), domain)
    reach = 0.1 * (model.weight[0] - model.weight[1]).abs().sum()
    torch.testing.assert_close(found.margin, model(x)[:, 0] - model(x)[:, 1] - reach)


def test_each_refinement_narrows_the_bounds_on_a_field():
    model, x = convolutional(), torch.rand(4, 2, 14, 12)
    spec = bp.Spec(x, [0] * 4, bp.Fourier(bp.lowpass(2), pixel_eps=0.1))
    found = [
        bp.bounds(model, spec, d) for d in ("interval", "forward", bp.Crown("forward"), "crown")
    ]
    widths = [float((b.upper - b.lower).detach().mean()) for b in found]
    assert widths == sorted(widths, reverse=True) and widths[0] > 10 * widths[-1]


def test_layers_come_by_name_in_the_models_layout():
    model, x = convolutional(), torch.rand(2, 2, 14, 12).double()
    layers = bp.bounds(model, bp.Spec(x, [0, 1], bp.Linf(0)), layers=True).layers
    for name, value in (("input", x), ("0", model[0](x)), ("3", model[:4](x)), ("9", model(x))):
        for end in layers[name]:
            torch.testing.assert_close(end, value)


def test_the_coefficients_attain_the_lower_bound():
    model, x = convolutional(), torch.rand(2, 2, 14, 12).double()
    spec = bp.Spec(x, [0, 1], bp.Linf(0.01), clip=None)
    found = bp.bounds(model, spec, coefficients=True)
    a = found.coefficients
    least = (a @ x.flatten(1)[..., None])[..., 0] - 0.01 * a.abs().sum(2) + found.offset
    torch.testing.assert_close(least, found.lower)


@pytest.mark.parametrize("domain", DOMAINS)
def test_bounds_are_differentiable(domain):
    model, x = convolutional(), torch.rand(2, 2, 14, 12)
    spec, weight = bp.Spec(x, [0, 1], bp.Fourier(bp.lowpass(2), pixel_eps=0.05)), model[2].weight
    (gradient,) = torch.autograd.grad(bp.bounds(model, spec, domain).lower.sum(), weight)
    direction, sums = torch.randn_like(weight) * 1e-8, []
    with torch.no_grad():
        for step in (1, -2):
            weight += step * direction
            sums.append(bp.bounds(model, spec, domain).lower.sum())
    assert float(sums[0] - sums[1]) / 2 == pytest.approx(float((gradient * direction).sum()), 1e-3)


@pytest.mark.parametrize("window", [(1, 1), (3, 2), (20, 17)])
@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (3, 1)])
@pytest.mark.parametrize(("channels", "groups", "dilation"), [(3, 1, 1), (4, 2, 2), (16, 1, 1)])
def test_every_route_spreads_a_window_alike(window, stride, channels, groups, dilation):
    weight, rows = torch.randn(6, channels // groups, 3, 4), torch.randn(2, *window, 6)
    layer = Conv(weight, size=(99, 99), stride=stride, dilation=(dilation,) * 2, groups=groups)
    maps = rows.permute(0, 3, 1, 2)
    expected = nn.functional.conv_transpose2d(maps, weight, None, stride, 0, 0, groups, dilation)
    torch.testing.assert_close(layer.spread(rows), expected.permute(0, 2, 3, 1))


def test_chunks_shrink_when_memory_runs_out():
    def work(part):
        torch.empty(2**60 if part.stop - part.start > 3 else 1, dtype=torch.uint8)
        return list(range(part.start, part.stop))

    assert [n for chunk in in_chunks(work, 20, 16) for n in chunk] == list(range(20))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("domain", DOMAINS)
def test_a_gpu_gives_the_same_bounds(domain):
    net, images, labels = bp.example(4)
    spec = bp.Spec(images, labels, bp.Fourier(bp.lowpass(2), pixel_eps=0.01))
    there, here = (bp.bounds(net, spec, domain, device=d).lower.cpu() for d in ("cuda", "cpu"))
    torch.testing.assert_close(there, here, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("ball", [bp.L1, bp.L2])
def test_a_ball_bounds_a_window_as_it_would_the_dense_row(ball):
    model, images = convolutional(), torch.rand(3, 2, 14, 12, dtype=torch.float64)
    spec = bp.Spec(images, [0] * 3, ball(torch.rand_like(images) / 4))
    task = Task(bp.load(model, (2, 14, 12)), spec, None)
    boxes = Boxes(torch.arange(3), task.pipeline.region.lower, task.pipeline.region.upper)
    local, dense = Graph(task), Graph(task)
    dense.stops = dense.narrow_stops
    request = Request(Precision(torch.float64, torch.float64))
    found, expected = (bp.Crown().bound(g, boxes, task.clauses, request) for g in (local, dense))
    assert local.balls
    torch.testing.assert_close(found.lower, expected.lower)


def test_stages_end_early_once_the_goal_is_met_or_out_of_reach(monkeypatch):
    monkeypatch.setattr("boundprop.domains.graph._WORTH_CUTTING", 0)
    spec = bp.Spec(torch.rand(6, 2, 14, 12), [0] * 6, bp.Fourier(bp.lowpass(2), pixel_eps=0.2))
    task = Task(bp.load(convolutional(), (2, 14, 12)), spec, None)
    graph, region = Graph(task), task.pipeline.region
    problem = graph, Boxes(torch.arange(6), region.lower, region.upper), task.clauses
    first, whole = (d.bound(*problem, Request()).lower for d in (bp.Forward(), bp.Crown("forward")))

    def staged(share):
        goal = first.lerp(whole, share)
        return goal, bp.Crown("forward").bound(*problem, Request(goal=goal, hasty=True)).lower

    goal, lower = staged(0.05)
    assert graph.waypoints and (lower > goal).all() and (lower < whole).all()
    assert (staged(100.0)[1] < whole).all()
