"""Networks and specifications that have fooled verifiers. The attack is off unless a test says so,
because an attack hides a wrong bound."""

import gzip
import math
from random import Random

import pytest
import torch
from soundness import specifications
from soundness.networks import Call
from torch import nn

import boundprop as bp
from boundprop import domains

DOMAINS = ["interval", "forward", "deeppoly", "crown"]
POSITIVE = bp.Linear([[([1.0], 0.0)]])
every_domain = pytest.mark.parametrize("domain", DOMAINS)


def line(weight, bias=0.0):
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(weight)
    layer.bias.data.fill_(bias)
    return layer


def chain(*layers):
    """The layers with a ReLU between each two, so that no importer can fold them."""
    return nn.Sequential(*[part for layer in layers for part in (nn.ReLU(), layer)][1:]).eval()


def between(lower, upper, property=POSITIVE):
    middle = torch.tensor([[lower / 2 + upper / 2]], dtype=torch.float64)
    return bp.Spec(middle, None, bp.Box(lower, upper), property, clip=None)


def verdict(model, spec, **options):
    (result,) = bp.verify(model, spec, **{"attack": False, "timeout": 0.1} | options)
    return result


def absorbing(large, weight, bias):
    """weight r(r(x + large) - large) + bias."""
    return chain(line(1, large), line(1, -large), line(weight, bias))


def underflowing():
    return chain(*map(line, [2.0**-80, 2.0**-80, 2.0**80, 2.0**80]), line(-1, 0.5))


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.copy = (chain(line(1e20), line(1e20)) for _ in range(2))

    def forward(self, x):
        return self.one(x) - self.copy(x) - 1


# The model, its range of x, what it computes there, and the real network's least value.
TRAPS = {
    "absorbed in float32": (absorbing(2.0**24, -1, 0.25), (0.5, 0.75), 0.25, -0.5),
    "absorbed in float64": (absorbing(2.0**54, -1, 0.25).double(), (0.5, 0.75), 0.25, -0.5),
    "absorbed in both": (absorbing(2.0**54, -1, 0.25), (0.5, 0.75), 0.25, -0.5),
    "underflow": (underflowing(), (1.0, 1.0), 0.5, -0.5),
    "overflow": (Overflowing().eval(), (1.0, 1.0), math.nan, -1.0),
}


@every_domain
@pytest.mark.parametrize("name", TRAPS)
def test_a_violation_that_floats_hide_is_never_verified(name, domain):
    model, ends, computed, least = TRAPS[name]
    x = torch.tensor([[ends[1]]], dtype=next(model.parameters()).dtype)
    assert model(x).item() == pytest.approx(computed, nan_ok=True)
    assert bp.bounds(model, between(*ends), domain).lower <= least
    result = verdict(model, between(*ends), domain=domain)
    assert result.status != "verified" and result.margin <= least


@pytest.mark.parametrize("name", TRAPS)
def test_a_violation_that_the_model_never_shows_stays_unknown(name):
    model, ends, _, _ = TRAPS[name]
    assert verdict(model, between(*ends), attack=True).status == "unknown"


def test_a_failure_of_float32_alone_is_falsified():
    model = absorbing(2.0**24, 1, -0.25)
    result = verdict(model, between(0.5, 1.0), attack=True, timeout=30)
    assert result.status == "falsified"
    assert model(result.counterexample.input[None]) == -0.25


@every_domain
@pytest.mark.parametrize("guarantee", ["real", "float32"])
def test_a_failure_of_float32_alone_is_never_verified(domain, guarantee):
    model, spec = absorbing(2.0**24, 1, -0.25), between(0.5, 1.0)
    assert verdict(model, spec, domain=domain, guarantee=guarantee).status != "verified"


class Spike(nn.Module):
    """0.5, but for a dip to -0.5 where a projection of the image is that of `centre`."""

    def __init__(self, centre, width):
        super().__init__()
        self.project, self.sides = nn.Linear(centre.numel(), 1), nn.Linear(1, 3)
        self.out = nn.Linear(3, 1)
        self.project.bias.data = -(self.project.weight.data @ centre.flatten().float())
        self.sides.weight.data.fill_(1 / width)
        self.sides.bias.data = torch.tensor([1.0, 0.0, -1.0])
        self.out.weight.data, self.out.bias.data = (
            torch.tensor([[-1.0, 2, -1]]),
            torch.tensor([0.5]),
        )

    def forward(self, x):
        return self.out(self.sides(self.project(x.flatten(1))).relu())


@pytest.mark.parametrize("name", specifications.PERTURBATIONS)
def test_a_narrow_spike_is_never_verified(name):
    random, image = Random(2), torch.rand(1, 1, 6, 7)
    spec = bp.Spec(image, None, specifications.perturbations(random, [name], image), POSITIVE)
    pipeline = spec.pipeline(image.device)
    member = pipeline.region.sample(torch.Generator().manual_seed(0))
    planted = pipeline.apply(member, torch.tensor([0]))
    model = Spike(planted, width=2.0**-16).eval()
    network = bp.load(model, (1, 6, 7))
    assert model(planted.float()) < 0 < model(image)
    for domain in DOMAINS:
        assert bp.bounds(network, spec, domain).lower < 0
        assert verdict(network, spec, domain=domain, timeout=0.03).status != "verified"


@pytest.fixture
def classifier():
    """A model, three images of three channels, and the classes that it gives them."""
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(48, 8), nn.ReLU()
    model, images = nn.Sequential(*layers, nn.Linear(8, 4)).eval(), torch.rand(3, 3, 5, 7)
    return model.requires_grad_(False), images, model(images).argmax(1)


def margins(logits, labels):
    others = torch.arange(logits.shape[1]) != labels[:, None]
    return (logits.gather(1, labels[:, None]) - logits)[others].view(len(logits), -1)


@pytest.mark.parametrize(
    "point",
    [
        bp.Linf(0),
        bp.L2(0),
        bp.Rotate(7, 7),
        bp.Light((1.1, 1.1), (0.05, 0.05)),
        bp.Fourier(bp.lowpass(2), eps=0),
        bp.GaussianBlur(0.6, 0.6),
    ],
    ids=lambda point: type(point).__name__,
)
def test_a_set_of_one_point_is_ordinary(classifier, point):
    model, images, _ = classifier
    pipeline = bp.Spec(images, [0, 0, 0], point).pipeline(images.device)
    logits = model(pipeline.apply(pipeline.region.lower, torch.arange(3)).float())
    spec = bp.Spec(images, logits.argmax(1), point)
    for domain in DOMAINS:
        found = bp.bounds(model, spec, domain)
        for end in (found.lower, found.upper):
            torch.testing.assert_close(end, margins(logits, spec.labels), atol=1e-3, rtol=0)
    assert all(result.status == "verified" for result in bp.verify(model, spec, attack=False))


@every_domain
def test_a_box_in_which_three_pixels_vary(classifier, domain):
    model, images, labels = classifier
    varies = torch.zeros(105, dtype=torch.bool).index_fill(0, torch.tensor([3, 50, 104]), True)
    varies = varies.view(3, 5, 7)
    box = bp.Box(images.masked_fill(varies, 0), images.masked_fill(varies, 1))
    found = bp.bounds(model, bp.Spec(images, labels, box), domain)
    for corner in torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3):
        seen = margins(model(images.masked_scatter(varies, corner.repeat(3))), labels)
        assert ((found.lower <= seen) & (seen <= found.upper)).all()
    assert (found.upper - found.lower).max() < 1


def test_a_range_without_the_misclassified_original_can_be_verified():
    """The first class scores the pixel above the centre, where a quarter turn puts the spot."""
    image = torch.zeros(1, 1, 5, 5)
    image[0, 0, 2, 4] = 1
    model = Call(lambda x: torch.stack([x[:, 0, 0, 2], x[:, 0, 2, 4]], 1))
    for attack in (False, True):
        result = verdict(model, bp.Spec(image, [0], bp.Rotate(89.9, 90)), attack=attack, timeout=30)
        assert result.status == "verified" and result.misclassified


@every_domain
def test_a_narrow_box_before_a_large_weight_is_no_point(domain):
    spec = between(0.0, 1e-6)
    found = bp.bounds(chain(line(1e7), line(-1, 9)), spec, domain)
    assert -1.001 < found.lower <= -1 + 1e-12 and 9 <= found.upper < 9.001
    assert verdict(chain(line(1e7), line(-1, 9)), spec, domain=domain).status != "verified"
    assert (
        verdict(chain(line(1e7), line(-1, 11)), spec, domain=domain, timeout=30).status
        == "verified"
    )


@every_domain
@pytest.mark.parametrize(
    "perturbation",
    [bp.Linf(0.02), bp.Rotate(-3, 3), bp.Fourier(bp.lowpass(2), eps=0.01)],
    ids=lambda perturbation: type(perturbation).__name__,
)
def test_batches_and_chunks_give_the_bounds_of_a_loop(classifier, perturbation, domain):
    model, images, labels = classifier
    network, named = bp.load(model, images.shape[1:]), domains.named(domain)

    def lower(part, memory=None):
        spec = bp.Spec(images[part], labels[part], perturbation)
        return bp.bounds(network, spec, type(named)(relaxation="closed", memory=memory)).lower

    loop = torch.cat([lower(slice(n, n + 1)) for n in range(3)])
    for count, memory in [(2, None), (3, None), (3, 2**14)]:
        torch.testing.assert_close(lower(slice(count), memory), loop[:count], atol=1e-4, rtol=0)


def spoilt(tensor, value):
    return tensor.flatten().index_fill(0, torch.tensor([1]), value).view_as(tensor)


def with_weight(model, value):
    model[0].weight.data = spoilt(model[0].weight.data, value)
    return model


SMALL = bp.Linf(0.01)
MISTAKES = {
    "5.*3|3.*5": lambda m, x, y: bp.Rotate(5, 3),
    "0.7.*0.1": lambda m, x, y: bp.Spec(x, y, bp.Box(0.7, 0.1)),
    "-0.25": lambda m, x, y: bp.Linf(-0.25),
    "images.*nan": lambda m, x, y: bp.Spec(spoilt(x, math.nan), y, SMALL),
    "images.*inf": lambda m, x, y: bp.Spec(spoilt(x, math.inf), y, SMALL),
    "weight.*nan": lambda m, x, y: bp.verify(with_weight(m, math.nan), bp.Spec(x, y, SMALL)),
    "weight.*inf": lambda m, x, y: bp.verify(with_weight(m, math.inf), bp.Spec(x, y, SMALL)),
    "upper.*inf": lambda m, x, y: bp.Box(0, math.inf),
    "eps.*nan": lambda m, x, y: bp.Linf(math.nan),
    "-0.5.*holds 0": lambda m, x, y: bp.Scale(-0.5, 1),
    "empty.*highpass": lambda m, x, y: bp.Spec(x, y, bp.Fourier(bp.highpass(9), eps=0.1)),
    "label 4": lambda m, x, y: bp.verify(m, bp.Spec(x, [0, 4, 1], SMALL)),
    "3, 5, 4": lambda m, x, y: bp.verify(bp.load(m, (3, 5, 7)), bp.Spec(x[..., :4], y, SMALL)),
    "crwon": lambda m, x, y: bp.verify(m, bp.Spec(x, y, SMALL), domain="crwon"),
    "flaot32": lambda m, x, y: bp.verify(m, bp.Spec(x, y, SMALL), guarantee="flaot32"),
    "multipy": lambda m, x, y: bp.Fourier(bp.lowpass(1), eps=0.1, mode="multipy"),
}


@pytest.mark.parametrize("named", MISTAKES)
def test_a_mistake_is_named(classifier, named):
    with pytest.raises(bp.BoundpropError, match=f"(?i){named}"):
        MISTAKES[named](*classifier)


# float32 rounds 0.1 up and 0.7 down, so the nearest floats lie inside [0.1, 0.7].
@every_domain
@pytest.mark.parametrize("row", [([1.0], -0.1), ([-1.0], 0.7)])
def test_a_box_end_is_rounded_outward_to_prove(row, domain):
    spec = between(0.1, 0.7, bp.Linear([[row]]))
    assert bp.bounds(line(1), spec, domain).lower <= 0
    assert verdict(line(1), spec, domain=domain).status != "verified"


# Here they lie outside: 0.7 rounds to below 0.7, and 1.1 to above 1.1.
@pytest.mark.parametrize("sign", [1, -1])
def test_a_box_end_is_rounded_inward_for_a_counterexample(sign):
    end = 0.7 if sign > 0 else 1.1
    broken = between(0.7, 1.1, bp.Linear([[([sign], -sign * end - 1e-6)]]))
    result = verdict(line(1), broken, attack=True, timeout=30)
    assert result.status == "falsified" and 0.7 <= result.counterexample.input.item() <= 1.1
    safe = between(0.7, 1.1, bp.Linear([[([sign], -sign * end + 1e-9)]]))
    assert verdict(line(1), safe, attack=True).status != "falsified"


@pytest.mark.parametrize(
    ("unsafe", "statuses"),
    [
        ("(<= Y_0 (- 0.5))", {"falsified"}),
        ("(< Y_0 (- 0.5))", {"verified", "unknown"}),
        ("(< Y_0 (- 0.501))", {"verified"}),
        ("(and (> Y_0 1e-3) (< Y_0 0.2))", {"verified"}),
        ("(and (> Y_0 0.3) (< Y_0 0.4))", {"falsified"}),
    ],
)
def test_a_vnnlib_formula_is_read_as_written(tmp_path, unsafe, statuses):
    """y = x, on two boxes with a gap between them."""
    text = f"""
        (declare-const X_0 Real) (declare-const Y_0 Real)
        ; (assert (>= X_0 0))
        (assert (or (and (>= X_0 (- 0.5)) (<= X_0 1e-6)) (and (>= X_0 0.25) (<= X_0 1))))
        (assert {unsafe})
    """
    path = tmp_path / "property.vnnlib.gz"
    path.write_bytes(gzip.compress(text.encode()))
    timeout = 0.2 if "unknown" in statuses else 30
    assert verdict(line(1), bp.read_vnnlib(path), attack=True, timeout=timeout).status in statuses
