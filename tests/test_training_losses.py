"""Losses: their order, their gradients, BatchNorm, shrunken sets and the warm-up."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import boundprop as bp
from boundprop.training import Adversarial, Augmented, Certified, Schedule, Standard, initialise

FIELD = bp.Fourier(bp.lowpass(2), pixel_eps=0.1)
SETS = {
    "linf": bp.Linf(0.05),
    "l2": bp.L2(0.3),
    "fourier": FIELD,
    "cosine": bp.Cosine(bp.lowpass(2), pixel_eps=0.1),
    "mix": lambda images: bp.AmplitudeMix(0.3 * images.roll(1, 0), bp.lowpass(2), (0, 0.3)),
    "blur": bp.GaussianBlur(0.3, 0.6),
    "geometry": [bp.Rotate(-2, 2), bp.Light(contrast=(0.95, 1.05))],
    "warp and noise": [bp.Translate(x=(-0.2, 0.2)), bp.Linf(0.01)],
}
DOMAINS = {
    "ibp": "interval",
    "crown-ibp": bp.Crown("interval"),
    "fb": bp.Crown("forward"),
    "pair": bp.Crown("pair"),
}


def network(norm=False):
    spatial, flat = ([nn.BatchNorm2d(3)], [nn.BatchNorm1d(8)]) if norm else ([], [])
    head = nn.Linear(27, 8), *flat, nn.ReLU(), nn.Linear(8, 3)
    return nn.Sequential(
        nn.Conv2d(1, 3, 3, 2, 1), *spatial, nn.ReLU(), nn.Flatten(), *head
    ).double()


@pytest.fixture
def batch():
    return torch.rand(6, 1, 6, 6, dtype=torch.float64), torch.arange(6) % 3


def repeatable(loss, *arguments):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return loss(*arguments)


def gradients(value, model):
    return torch.autograd.grad(value, list(model.parameters()))


def check_gradient(loss, model, batch, radius=0.7):
    """Along a random direction in each parameter, against central differences."""
    slopes = gradients(repeatable(loss, model, *batch, radius), model)
    assert slopes[0].abs().sum() > 0
    direction, values = [torch.randn_like(p) for p in model.parameters()], []
    for step in (1e-7, -1e-7):
        moved = copy.deepcopy(model)
        for parameter, change in zip(moved.parameters(), direction, strict=True):
            parameter.data += step * change
        values.append(repeatable(loss, moved, *batch, radius).item())
    slope = sum((g * d).sum() for g, d in zip(slopes, direction, strict=True)).item()
    assert slope == pytest.approx((values[0] - values[1]) / 2e-7, rel=1e-4)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", ["linf", "fourier", "mix", "geometry"])
def test_certified_gradients_match_differences(name, domain, norm, batch):
    check_gradient(Certified(SETS[name], DOMAINS[domain]), network(norm), batch)


@pytest.mark.parametrize(
    "loss",
    [
        Augmented(SETS["geometry"]),
        Adversarial(bp.Linf(0.05)),
        Certified(bp.Linf(0.1), warm_up=5),
        Certified(bp.Rotate(-30, 30), share=0.05),
        Certified(FIELD, count=2),
        Certified(bp.Linf(0.05), share=0.4, around="attack"),
        0.7 * Adversarial(bp.Linf(0.05)) + 0.3 * Certified(FIELD),
        Augmented(bp.Rotate(-10, 10), then=Certified(bp.Linf(0.05))),
    ],
)
def test_other_gradients_match_differences(loss, batch):
    check_gradient(loss, network(norm=True), batch)


@pytest.mark.parametrize("radius", [0.3, 1.0])
@pytest.mark.parametrize("name", SETS)
def test_certified_losses_are_above_every_member(name, radius, batch):
    model, given = network(norm=True).eval(), SETS[name]
    sampled, attacked = (kind(given)(model, *batch, radius) for kind in (Augmented, Adversarial))
    assert sampled < attacked
    for domain in DOMAINS.values():
        assert attacked < Certified(given, domain)(model, *batch, radius)


@pytest.mark.parametrize("kind", [Augmented, Adversarial, Certified])
@pytest.mark.parametrize("name", ["linf", "l2", "fourier", "mix", "geometry"])
def test_radius_zero_is_plain_training_even_with_batch_norm(name, kind, batch):
    model = network(norm=True)
    plain = copy.deepcopy(model)
    expected, found = F.cross_entropy(plain(batch[0]), batch[1]), kind(SETS[name])(model, *batch, 0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found, model), gradients(expected, plain))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_running_statistics_follow_the_clean_batch_once(batch):
    model = network(norm=True).append(nn.Dropout(0.5))
    plain = copy.deepcopy(model)
    plain(batch[0])
    (Certified(FIELD) + Adversarial(FIELD) + Standard())(model, *batch).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert all(part.training and "forward" not in vars(part) for part in model.modules())
    with pytest.raises(bp.ModelError, match="eval"):
        bp.verify(model, bp.Spec(*batch, FIELD))


def test_a_shared_batch_norm_is_refused(batch):
    norm = nn.BatchNorm2d(1)
    model = nn.Sequential(norm, nn.ReLU(), norm, nn.Flatten(), nn.Linear(36, 3)).double()
    with pytest.raises(bp.ModelError, match="runs twice"):
        Certified(FIELD)(model, *batch)


@pytest.mark.parametrize(
    "family",
    [
        lambda r: bp.L2(r),
        lambda r: bp.L1(r),
        lambda r: bp.Fourier(bp.lowpass(2), pixel_eps=0.2 * r),
        lambda r: bp.Scale(1 - 0.04 * r, 1 + 0.08 * r),
        lambda r: bp.Rotate(10, 10 + 4 * r),
        lambda r: bp.Linf(0.1 * r),
    ],
)
def test_a_share_of_the_radius_is_the_set_of_that_radius(family, batch):
    class OnesOwn(bp.Perturbation):
        def bind(self, context):
            return family(1).bind(context)

    model, domain = network(), bp.Crown("forward")
    expected = Certified(family(0.25), domain, clip=None)(model, *batch)
    for whole in family(1), OnesOwn():
        found = Certified(whole, domain, clip=None)(model, *batch, 0.25)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("given", [bp.Linf(0.1), bp.L2(0.5), FIELD, bp.Rotate(-30, 30)])
def test_a_small_set_holds_its_anchor_and_stays_in_the_whole(given, batch):
    pipeline = bp.Spec(*batch, given).pipeline(torch.device("cpu"))
    anchors = pipeline.region.sample(torch.default_generator)
    whole, small = pipeline.region, pipeline.shrunk(0.2, anchors).region
    torch.testing.assert_close(small.upper - small.lower, 0.2 * (whole.upper - whole.lower))
    torch.testing.assert_close(small.project(anchors), anchors)
    rows = torch.randn(6, 20, anchors.shape[1], dtype=torch.float64)
    for members in small.sample(torch.default_generator), small.project(9 * rows[:, 0]):
        torch.testing.assert_close(whole.project(members), members)
        assert (small.parts[0].minima(rows).sum(-1) <= (rows @ members[..., None])[..., 0]).all()


def test_small_boxes_lie_between_the_attack_and_the_whole_bound(batch):
    model, noise = network(), bp.Linf(0.1)
    losses = Adversarial(noise), Certified(noise, share=0.3, around="attack"), Certified(noise)
    attacked, small, whole = (repeatable(loss, model, *batch) for loss in losses)
    assert attacked < small < whole


def test_each_image_draws_its_own_partner_from_a_pool():
    class Brightness(Standard):
        def of(self, batch):
            return batch.images.mean((1, 2, 3))

    pool = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1, 1).expand(3, 1, 6, 6)
    loss = Augmented(bp.AmplitudeMix(pool, bp.lowpass(1), (1, 1)), then=Brightness())
    found = loss(network(), torch.full((32, 1, 6, 6), 0.8), torch.zeros(32, dtype=torch.long))
    assert set((10 * found).round(decimals=3).tolist()) == {1, 2, 3}


@pytest.mark.parametrize("norm", [False, True])
def test_a_count_bounds_the_first_images_with_the_whole_batchs_statistics(norm, batch):
    model, (images, labels) = network(norm), batch
    expected = F.cross_entropy(model(images)[:2], labels[:2])
    torch.testing.assert_close(Certified(bp.Linf(0), count=2)(model, *batch), expected)
    torch.testing.assert_close(*(Certified(FIELD, count=n)(model, *batch) for n in (99, None)))


def test_autocast_leaves_a_certified_loss_as_it_is(batch):
    arguments = network().float(), batch[0].float(), batch[1]
    with torch.autocast("cpu"):
        found = Certified(FIELD)(*arguments)
    assert found == Certified(FIELD)(*arguments)


def test_losses_add_and_scale(batch):
    model, bound = network(), Certified(FIELD)
    expected = 0.5 * (3 * Standard()(model, *batch) + bound(model, *batch))
    torch.testing.assert_close((0.5 * (Standard() * 3 + bound))(model, *batch), expected)


def test_the_schedule_is_the_s_curve():
    schedule, e = Schedule(0.1, 0.9), 0.25
    assert [schedule(done) for done in (0, 0.1, 0.5, 0.9, 1)] == pytest.approx([0, 0, 0.5, 1, 1])
    assert schedule(0.3) == pytest.approx(e**1.5 / (e**1.5 + (1 - e) ** 1.5))
    assert Schedule(0, 0)(0) == 1


def test_initialisation_keeps_intervals_from_growing():
    hidden = [m for _ in range(3) for m in (nn.Linear(200, 200), nn.ReLU())]
    model, images = nn.Sequential(*hidden, nn.Linear(200, 3)), torch.rand(4, 200)
    loss, labels = Certified(bp.Linf(0.05)), torch.zeros(4, dtype=torch.long)
    before, last = loss(model, images, labels), model[-1].weight.clone()
    initialise(model)
    assert model[0].weight.std().item() == pytest.approx(math.sqrt(2 * math.pi) / 200, rel=0.02)
    assert torch.equal(model[-1].weight, last)
    assert loss(model, images, labels) < before / 5


@pytest.mark.parametrize(
    ("gain", "biases", "penalty"),
    [
        (1, (5, -5), 0),
        (8, (5, -5), 1 - 2 / 8),  # intervals grow eightfold
        (1, (8, -2), 1 - 2 / 4),  # the active neuron has four times the mass
        (1, (5, 5), 0),  # no neuron is inactive
    ],
)
def test_the_regularisers_have_their_stated_values(gain, biases, penalty):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    model[0].weight.data, model[0].bias.data = gain * torch.eye(2), torch.tensor(biases).float()
    arguments = model, torch.zeros(1, 2), torch.tensor([0]), 0.5
    warm, cold = (Certified(bp.Linf(0.1), clip=None, warm_up=w)(*arguments) for w in (2, 0))
    assert (warm - cold).item() == pytest.approx(penalty, abs=1e-3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Certified(FIELD, "ibp"), "'ibp'"),
        (lambda: Certified(FIELD, share=0), "share"),
        (lambda: Certified(FIELD, count=0), "count"),
        (lambda: Certified(FIELD, around="pgd"), "'pgd'"),
        (lambda: Certified(0.1), "0.1 is not a perturbation"),
        (lambda: Adversarial(FIELD, attack="pgd"), "'pgd'"),
        (lambda: Augmented(FIELD, then=Standard), "not a loss"),
        (lambda: -1 * Standard(), "negative"),
        (lambda: Schedule(10, 140), "shares of 1"),
        (lambda: Standard()(network(), torch.rand(1, 1, 6, 6), torch.tensor([0]), 8), "not 8"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(bp.SpecError, match=message):
        mistake()
