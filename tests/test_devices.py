"""What a GPU needs, checked without one, and the CUDA path itself where there is one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import boundprop as bp
from boundprop.domains import Boxes, Graph, Request, named
from boundprop.domains.dual import Core, Objective, ascend
from boundprop.domains.margins import Margins
from boundprop.specs.task import Task
from boundprop.training import Adversarial, Augmented, Certified, fit

CHANGES = {
    "pixels": bp.Linf(0.01),
    "field": bp.Fourier(bp.lowpass(2), pixel_eps=0.05, norm="box"),
    "discs": bp.Fourier(bp.lowpass(2), pixel_eps=0.05),
    "geometry": [bp.Rotate(-5, 5), bp.Light((0.9, 1.1))],
    "blur": bp.GaussianBlur(0.2, 0.6),
}
CHEAP = ["interval", "forward", *map(bp.Crown, ("interval", "forward", "pair"))]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def problem():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 8)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(8, 3)).eval()
    images = torch.rand(4, 1, 6, 6)
    return model, images, model(images).argmax(1)


def every_loss(change):
    return Augmented(change) + Adversarial(change) + Certified(change, share=0.5, warm_up=0.5)


class Waits(TorchFunctionMode):
    """Lists the calls for which the processor would have to wait, were the tensors on a GPU."""

    NAMES = "item tolist numpy cpu equal nonzero unique bincount __bool__ __int__ __float__"

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        self.seen += [name for name in self.NAMES.split() if name == function.__name__]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("domain", CHEAP, ids=str)
@pytest.mark.parametrize("name", ["pixels", "field"])
def test_a_cheap_bound_on_a_box_never_waits(name, domain, problem, as_written):
    model, images, labels = problem
    task = Task(bp.load(model, (1, 6, 6)), bp.Spec(images, labels, CHANGES[name]), None)
    graph, region = Graph(task), task.pipeline.region
    as_written()
    with Waits() as waits:
        boxes = Boxes(torch.arange(4), region.lower, region.upper)
        bound = named(domain).bound(graph, boxes, task.clauses, Request())
    assert waits.seen == [] and bound.lower.isfinite().all()


def waits_in(work):
    with Waits() as waits:
        work()
    return len(waits.seen)


@pytest.mark.parametrize("attack", [bp.PGD, bp.Annealing])
@pytest.mark.parametrize("name", CHANGES)
def test_an_attack_does_not_wait_between_its_steps(name, attack, problem, as_written):
    model, images, labels = problem
    task = Task(bp.load(model, (1, 6, 6)), bp.Spec(images, labels, CHANGES[name]), None)
    index = torch.arange(4)
    start = task, index, task.pipeline.mildest(index), torch.Generator()
    as_written()
    with torch.no_grad():
        counts = [waits_in(partial(attack(steps=steps).run, *start)) for steps in (1, 1, 6)]
    assert counts[1] == counts[2]


@pytest.mark.parametrize("curve", [nn.ReLU(), nn.Tanh()], ids=str)
@pytest.mark.parametrize("name", ["pixels", "field", "discs"])
@torch.no_grad()
def test_an_ascent_does_not_wait_between_its_steps(name, curve, problem, as_written):
    model, images, labels = problem
    model[5] = curve
    task = Task(bp.load(model, (1, 6, 6)), bp.Spec(images[:1], labels[:1], CHANGES[name]), None)
    boxes = Boxes(torch.arange(1), task.pipeline.region.lower, task.pipeline.region.upper)
    as_written()
    sweep = bp.Crown().bound(Graph(task), boxes, task.clauses, Request()).sweep
    core, margins = Core(sweep, 0), Margins(sweep, task.clauses)
    objective = Objective(core.lower, core.upper, margins.base, margins.rows)
    goal = torch.full((1,), torch.inf)
    counts = [waits_in(partial(ascend, core, objective, steps, goal)) for steps in (2, 2, 8)]
    assert core.size and counts[1] == counts[2]


@pytest.mark.parametrize("name", CHANGES)
def test_nothing_is_made_on_the_default_device(name, problem, as_written):
    model, images, labels = problem
    spec = bp.Spec(images, labels, CHANGES[name])
    expected = [result.status for result in bp.verify(model, spec)]
    as_written()
    with torch.device("meta"):
        found = bp.verify(model, bp.Spec(images, labels, CHANGES[name]))
        loss = every_loss(CHANGES[name])(model.train(), images, labels, 0.5)
    assert [result.status for result in found] == expected and loss.isfinite()


@needs_cuda
@pytest.mark.parametrize("name", CHANGES)
def test_cuda_gives_the_same_verdicts_and_trains(name, problem):
    model, images, labels = problem
    spec = bp.Spec(images, labels, CHANGES[name])
    here, there = ([r.status for r in bp.verify(model, spec, device=d)] for d in ("cpu", "cuda"))
    assert there == here
    trained = copy.deepcopy(model).cuda()
    fit(trained, images, labels, every_loss(CHANGES[name]), epochs=2)
    assert not trained[0].weight.cpu().equal(model[0].weight)
