"""Optimised slopes, neuron splits and leaf LPs: sound whatever is proposed, and complete."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.domains import Boxes, Graph, Request
from boundprop.domains.dual import Core, Objective, ascend, certify
from boundprop.domains.dual.kinks import Hinges
from boundprop.domains.dual.quadratic import RANK, Balls
from boundprop.domains.margins import Margins
from boundprop.reference import minima
from boundprop.search.leaves import solved
from boundprop.specs.task import Task


class Residual(nn.Module):
    """One node feeds two activations, and one skips a layer."""

    def __init__(self, inputs):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, 4), nn.Linear(4, 4)
        self.last = nn.Linear(4, 3)

    def forward(self, x):
        z = self.first(x)
        return self.last(self.second(z.relu()).relu() + z.clamp(-0.1, 0.2))


def prelu():
    layer = nn.PReLU(5)
    layer.weight.data.uniform_(-0.5, 1.5)
    return layer


def network(kind, inputs):
    if kind == "residual":
        return Residual(inputs).eval()
    f = {"relu": nn.ReLU, "prelu": prelu, "clamp": lambda: nn.Hardtanh(-0.2, 0.3), "tanh": nn.Tanh}
    layers = nn.Linear(inputs, 5), f[kind](), nn.Linear(5, 5), f[kind](), nn.Linear(5, 3)
    return nn.Sequential(*layers).eval()


def above(x, perturbation, rows, level):
    """The specification that one of the rows exceeds `level`."""
    clause = [(row, -level) for row in rows]
    return bp.Spec(x, None, perturbation, bp.Linear([clause]), clip=None)


ONE, EITHER = [[1.0, -1.0, 0.0]], [[1.0, -1.0, 0.0], [-1.0, 1.0, 0.2]]


@pytest.mark.parametrize(
    ("kind", "inputs", "rows"),
    [
        ("relu", 5, EITHER),
        ("relu", 14, ONE),
        ("relu", 14, EITHER),
        ("relu", 80, ONE),
        ("prelu", 14, ONE),
        ("prelu", 80, EITHER),
        ("clamp", 14, EITHER),
        ("residual", 80, ONE),
    ],
)
def test_the_search_agrees_with_the_milp_on_both_sides_of_the_minimum(kind, inputs, rows):
    net, x, box = network(kind, inputs), torch.rand(1, inputs), bp.Linf(2 / inputs**0.7)
    least = float(minima(net, above(x, box, rows, 0.0)).margin)

    (safe,) = bp.verify(net, above(x, box, rows, least - 1e-4), attack=False)
    assert safe.status == "verified"
    assert safe.margin <= 1e-4 + 1e-6
    (unsafe,) = bp.verify(net, above(x, box, rows, least + 1e-4), attack=False)
    assert unsafe.status == "unknown"
    assert "time" not in unsafe.reason
    # With no steps of its own, the attack leaves the counterexample to the search's minimisers.
    (broken,) = bp.verify(net, above(x, box, rows, least + 1e-4), attack=bp.PGD(0, restarts=1))
    assert broken.status == "falsified"


def test_a_leaf_resolves_margins_below_float32():
    net, x, box = network("relu", 14).double(), torch.rand(1, 14).double(), bp.Linf(0.5)
    worst = minima(net, above(x, box, ONE, 0.0)).inputs
    least = float(net(worst).detach()[0] @ torch.tensor(ONE[0]).double())
    assert bp.verify(net, above(x, box, ONE, least - 1e-9), attack=False)[0].status == "verified"
    assert bp.verify(net, above(x, box, ONE, least + 1e-9), attack=False)[0].status == "unknown"


@pytest.mark.parametrize(
    ("kind", "inputs", "ball"),
    [("relu", 14, bp.L2(1.0)), ("relu", 14, bp.L1(1.5)), ("tanh", 80, bp.Linf(0.05))],
)
def test_round_sets_and_curved_neurons_close_in_on_the_attack(kind, inputs, ball):
    net, x = network(kind, inputs), torch.rand(1, inputs)
    task = Task(bp.load(net, x.shape[1:]), above(x, ball, ONE, -100.0), None)
    index, generator = torch.zeros(32, dtype=torch.long), torch.Generator().manual_seed(0)
    start = task.pipeline.region[index].sample(generator)
    least = float(bp.PGD(60).run(task, index, start, generator)[1].min()) - 100
    rough = float(bp.bounds(net, above(x, ball, ONE, least)).margin.detach())
    assert rough < -1e-3
    assert (
        bp.verify(net, above(x, ball, ONE, least + rough / 4), attack=False)[0].status == "verified"
    )
    assert bp.verify(net, above(x, ball, ONE, least + 1e-4))[0].status == "falsified"


@torch.no_grad()
def test_a_mixture_of_rows_proves_a_clause_that_no_row_does():
    net, x = nn.Linear(2, 2).eval(), torch.zeros(1, 2)
    net.weight.copy_(torch.tensor([[1.0, 1.0], [-2.0, -2.0]]))
    net.bias.fill_(0.3)
    either = bp.Linear([[([1.0, 0.0], 0.0), ([0.0, 1.0], 0.0)]])
    spec = bp.Spec(x, None, bp.Linf(1.0), either, clip=None)
    assert (bp.bounds(net, spec).lower < 0).all()
    (result,) = bp.verify(net, spec, attack=False)
    assert (result.status, result.boxes) == ("verified", 1)
    assert result.margin <= 0.3 + 1e-7


def rooted(net, spec):
    task = Task(bp.load(net, spec.images.shape[1:]), spec, None)
    region = task.pipeline.region
    boxes = Boxes(torch.zeros(1, dtype=torch.long), region.lower, region.upper)
    sweep = bp.Crown().bound(Graph(task), boxes, task.clauses, Request()).sweep
    core, margins = Core(sweep, 0), Margins(sweep, task.clauses)
    return task, core, Objective(core.lower, core.upper, margins.base, margins.rows)


@pytest.mark.parametrize("perturbation", [bp.Linf(0.6), bp.L2(1.0)], ids=["box", "ball"])
@pytest.mark.parametrize("kind", ["relu", "prelu", "clamp", "tanh", "residual"])
@torch.no_grad()
def test_any_proposal_is_certified_soundly(kind, perturbation):
    task, core, objective = rooted(
        network(kind, 4), above(torch.rand(1, 4), perturbation, EITHER, 0.0)
    )
    index, generator = torch.zeros(20_000, dtype=torch.long), torch.Generator().manual_seed(0)
    region = task.pipeline.region[index]
    points = region.project(2 * region.sample(generator) - region.lower / 2 - region.upper / 2)
    least = task.margins(points, index).min()

    objective = objective[index[:200]]
    good = ascend(core, objective, 30, torch.full((200,), torch.inf)).proposal
    noise = torch.logspace(-6, 2, 200)[:, None]

    def shaken(x):
        return x + noise.view(-1, *[1] * (x.ndim - 1)) * torch.randn_like(x)

    hinges = good.hinges and Hinges(*map(shaken, good.hinges))
    proposal = good._replace(nu=shaken(good.nu), weights=shaken(good.weights), hinges=hinges)
    proposal.nu[-1], proposal.weights[-2] = torch.nan, torch.nan
    lower = certify(core, objective, proposal).lower
    assert (lower <= least).all()
    assert lower[0] > least - 0.1
    assert lower[-1] == -torch.inf


@torch.no_grad()
def test_contradictory_splits_are_proved():
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 3)).eval()
    net[0].weight.copy_(torch.tensor([[1.0, 1.0], [-1.0, -1.0]]))
    net[0].bias.fill_(-0.1)  # so that the two neurons cannot both be active
    _, core, objective = rooted(net, above(torch.zeros(1, 2), bp.Linf(1.0), ONE, 5.0))
    active = replace(objective, lower=torch.zeros(1, 2))
    proposal = solved(core, active).proposal
    assert certify(core, active, proposal).lower > 0
    assert certify(core, objective, proposal).lower < 0
    crossed = replace(active, upper=-torch.ones(1, 2))
    assert certify(core, crossed, proposal).lower == torch.inf


@pytest.mark.parametrize("squares", [3, 30])
def test_the_quadratic_bound_lies_within_shors_ratio_of_the_best_corner(squares):
    u, linear = torch.randn(20, squares, 9).double(), torch.randn(20, 9).double()
    corners = torch.tensor([(1, *x) for x in itertools.product((-1, 1), repeat=8)]).double()
    best = ((u @ corners.T).square().sum(1) + linear @ corners.T).amax(1)
    balls = Balls(torch.arange(9), 9)
    vectors = balls.normalized(torch.randn(20, RANK, 9).double())
    assert (balls.maximize(u, linear, vectors) >= best).all()

    form = u.mT @ u
    form[:, 0] += linear / 2
    form[:, :, 0] += linear / 2
    for _ in range(100):
        vectors = balls.turned(vectors, vectors @ form)
    most = balls.maximize(u, linear, vectors)
    assert (best <= most).all() and (most <= best * torch.pi / 2).all()


@pytest.mark.parametrize("norm", ["box", "amplitude", "l2"])
def test_optimised_bounds_beat_every_single_neuron_relaxation_on_a_field(norm):
    convolutions = nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 2), nn.ReLU()
    net = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(36, 3)).eval()
    field = bp.Fourier(bp.lowpass(3), eps=0.1 if norm == "l2" else 0.02, norm=norm)
    spec = bp.Spec(torch.rand(2, 1, 9, 9), torch.tensor([0, 1]), field)
    with torch.no_grad():
        plain, tight = (bp.bounds(net, spec, d) for d in (bp.Crown(), bp.Crown(steps=20)))
    assert (tight.lower > plain.lower).all() and (tight.upper < plain.upper).all()

    task, generator = Task(bp.load(net, (1, 9, 9)), spec, None), torch.Generator().manual_seed(0)
    index = torch.arange(2)
    _, attacked = bp.PGD(50).run(task, index, task.pipeline.mildest(index), generator)
    assert (tight.margin <= attacked).all()
    if norm == "box":
        assert (tight.margin > minima(net, spec, "lp").margin).all()


@pytest.mark.parametrize("inputs", [3, 8])
def test_optimised_bounds_give_a_direction_of_ascent(inputs):
    net = network("relu", inputs)
    spec = bp.Spec(torch.rand(2, inputs), torch.tensor([0, 1]), bp.Linf(0.3))

    def total():
        return bp.bounds(net, spec, bp.Crown(steps=10), upper=False).lower.sum()

    before = total()
    before.backward()
    with torch.no_grad():
        for weight in net.parameters():
            weight += 1e-3 * weight.grad
        gain = 1e-3 * sum(weight.grad.square().sum() for weight in net.parameters())
        assert total() - before == pytest.approx(float(gain), rel=0.2)


def test_steps_must_be_a_count():
    with pytest.raises(bp.SpecError, match="steps"):
        bp.Crown(steps=-1)


@pytest.mark.parametrize("ball", [bp.L1(15.0), bp.L2(0.5)], ids=repr)
def test_leaves_of_clipped_balls_belong_to_their_own_images(ball):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 4), nn.ReLU(), nn.Linear(4, 2)).eval()
    images = (torch.rand(3, 1, 28, 28) > 0.5).float()
    spec = bp.Spec(images, model(images).argmax(1), ball)
    proofs = bp.verify(model, spec, timeout=0.5, attack=False)
    attacks = bp.attack(model, spec)
    assert max(result.boxes for result in proofs) > 3
    for proof, attack in zip(proofs, attacks, strict=True):
        assert (proof.status, attack.status) != ("verified", "falsified")
