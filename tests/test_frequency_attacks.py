"""Annealing, and frequency sets from a bound down to an attack."""

import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.attacks import Objective
from boundprop.specs.task import Task

INDEX = torch.arange(3)
SETS = {
    "discs": bp.Fourier(bp.lowpass(2), 0.02),
    "boxes": bp.Fourier(bp.lowpass(2), 0.02, norm="box"),
    "ball": bp.Fourier(bp.lowpass(2), 0.05, norm="l2"),
    "sectors": bp.Fourier(bp.lowpass(2), amplitude=(0.01, 0.02), phase=(2, 4)),
    "filter": bp.Filter(bp.lowpass(2), (0.8, 1.2), (-0.3, 0.3)),
    "kernel": bp.Kernel(bp.sharpen()),
}


def network(hidden=True):
    middle = [nn.ReLU()] if hidden else []
    return nn.Sequential(nn.Flatten(), nn.Linear(90, 12), *middle, nn.Linear(12, 2)).eval()


def safe_task(perturbation, net):
    """The margin stays positive, so that an attack never stops early."""
    net[-1].bias.data[0] = 10
    spec = bp.Spec(torch.rand(3, 1, 9, 10), [0] * 3, perturbation, clip=None)
    return Task(bp.load(net, (1, 9, 10)), spec, None)


def attacked(attack, task):
    start, generator = task.pipeline.mildest(INDEX), torch.Generator().manual_seed(0)
    return attack.run(task, INDEX, start, generator)


@pytest.mark.parametrize("perturbation", SETS.values(), ids=SETS)
def test_annealing_nears_the_exact_minimum_of_a_linear_network(perturbation):
    net = network(hidden=False)
    task = safe_task(perturbation, net)
    exact = bp.bounds(net, task.spec).margin
    start = task.margins(task.pipeline.mildest(INDEX), INDEX)[:, 0]
    _, margin = attacked(bp.Annealing(), task)
    assert (exact <= margin + 1e-5).all() and (margin - exact <= 0.1 * (start - exact) + 1e-3).all()


@pytest.mark.parametrize("perturbation", SETS.values(), ids=SETS)
def test_annealing_never_leaves_the_set(perturbation):
    class Watched(Objective):
        calls = 0

        def __call__(self, points):
            self.calls += 1
            assert torch.allclose(self.region.project(points), points, atol=1e-12, rtol=0)
            return super().__call__(points)

    task = safe_task(perturbation, network())
    objective = Watched(task, INDEX, task.pipeline.mildest(INDEX))
    bp.Annealing(steps=30, step_size=50, temperature=100).descend(objective, torch.Generator())
    assert objective.calls == 31


def test_annealing_repeats_itself():
    task = safe_task(SETS["discs"], network())
    assert torch.equal(*(attacked(bp.Annealing(steps=20), task)[0] for _ in range(2)))


@pytest.mark.parametrize("option", [{"steps": -1}, {"step_size": -1}, {"temperature": -1}])
def test_annealing_names_a_bad_option(option):
    with pytest.raises(bp.SpecError, match=f"{next(iter(option))}.*-1"):
        bp.Annealing(**option)


@pytest.mark.parametrize(
    ("attack", "name"),
    [(bp.PGD, "step_size"), (bp.Annealing, "step_size"), (bp.Annealing, "temperature")],
)
def test_an_attack_refuses_a_list_for_a_number(attack, name):
    with pytest.raises(bp.SpecError, match=f"{name} must be one number"):
        attack(**{name: [0.1, 0.2]})


@pytest.mark.parametrize("domain", ["interval", "forward", "crown"])
@pytest.mark.parametrize("band", [bp.lowpass(2), bp.highpass(0)], ids=repr)
def test_discs_are_bounded_soundly_and_no_worse_than_boxes(domain, band):
    net, images = network(), torch.rand(3, 1, 9, 10)
    discs, boxes = (
        bp.Spec(images, [0] * 3, bp.Fourier(band, 0.003, norm=norm))
        for norm in ("amplitude", "box")
    )
    lower = bp.bounds(net, discs, domain).margin
    assert (lower >= bp.bounds(net, boxes, domain).margin - 1e-4).all()
    assert (lower <= attacked(bp.PGD(), Task(bp.load(net, (1, 9, 10)), discs, None))[1]).all()


@pytest.mark.parametrize("attack", [False, bp.Annealing()], ids=["no attack", "annealing"])
def test_verify_tells_a_disc_from_its_box(attack):
    """The margin is 0.12 - Re c - Im c, whose least value is in a corner of the box."""
    net, mask = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)).eval(), [[False, False, False, True]]
    net[1].weight.data = torch.tensor([[-1.0, 1, 0, 0], [0, 0, 0, 0]])
    net[1].bias.data = torch.tensor([0.12, 0])

    def verdict(norm):
        spec = bp.Spec(torch.full((1, 1, 1, 4), 0.5), [0], bp.Fourier(mask, 0.08, norm=norm))
        return bp.verify(net, spec, attack=attack, branch=False)[0]

    assert verdict("amplitude").status == "verified"
    assert verdict("amplitude").margin == pytest.approx(0.12 - 0.08 * 2**0.5, abs=1e-5)
    box = verdict("box")
    assert box.status == ("falsified" if attack else "unknown")
    if attack:
        c = box.counterexample.parameters["coefficients"].item()
        assert c.real + c.imag >= 0.12 and max(c.real, c.imag) <= 0.08
