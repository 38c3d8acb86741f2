"""Brackets hold the true radius, which a linear model gives in closed form."""

import math

import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.io.vnnlib.export import export_vnnlib
from boundprop.reference import minima


@pytest.fixture
def linear():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).eval()
    images = 0.4 + 0.2 * torch.rand(4, 1, 8, 8)
    with torch.no_grad():
        outputs = model(images)
    row = (model[1].weight[0] - model[1].weight[1]).detach()
    return model, images, outputs.argmax(1), (outputs[:, 0] - outputs[:, 1]).abs(), row


def test_a_bracket_holds_the_true_radius(linear):
    model, images, labels, margins, row = linear
    eps = torch.tensor([0.01, 0.02, 0.1, 0.01])
    labels[3] = 1 - labels[3]
    spec = bp.Spec(images, labels, bp.Linf(eps), clip=None)
    *radii, wrong = bp.certified_radius(model, spec, largest=64)
    for radius, truth in zip(radii, margins / row.abs().sum() / eps, strict=False):
        assert radius.proved < truth <= radius.broken <= radius.proved / 0.95
        assert radius.counterexample is not None and not radius.misclassified
    assert (wrong.proved, wrong.broken, wrong.misclassified) == (0, 0, True)


def test_without_the_attack_only_the_proof_is_sought(linear):
    model, images, labels, margins, row = linear
    spec = bp.Spec(images, labels, bp.Light(brightness=(-0.1, 0.1)), clip=None)
    radii = bp.certified_radius(model, spec, attack=False)
    for radius, truth in zip(radii, margins / row.sum().abs() / 0.1, strict=True):
        assert min(8, 0.95 * truth) <= radius.proved < truth and radius.broken == math.inf


def test_both_ends_can_be_checked_again_where_one_bound_leaves_a_gap():
    net, images, labels = bp.example(3)
    spec = bp.Spec(images, labels, bp.Linf(4 / 255))
    options = {"domain": "interval", "branch": False}
    for n, radius in enumerate(bp.certified_radius(net, spec, precision=0.3, **options)):
        if not radius.misclassified:
            assert bp.verify(net, bp.grown(spec, radius.proved, [n]))[0].status == "verified"
            assert radius.proved < radius.broken
        if found := radius.counterexample:
            assert (found.input - images[n]).abs().max() <= radius.broken * 4 / 255 + 1e-7
            assert net.source(found.input[None]).argmax() != labels[n]


def test_the_spectrum_of_a_linear_model_is_its_fourier_transform(linear):
    model, images, labels, margins, row = linear
    with torch.no_grad():
        model[1].bias[0] += 0.02 * (1 - 2 * labels[0]) - margins[0] * (1 - 2 * labels[0])
    spectrum = bp.certified_spectrum(model, images[:1], labels[:1], 2, pixel_eps=0.05)
    truth = (0.02 / torch.fft.fftshift(torch.fft.fft2(row.view(8, 8))).abs())[3:6, 3:6]
    proved, broken = (spectrum.grid(end)[3:6, 3:6] for end in ("proved", "broken"))
    assert len(spectrum.bands) == 5 and spectrum.grid().isnan().sum() == 64 - 9
    assert (proved < truth).all() and (truth <= broken).all()
    assert (proved >= 0.85 * truth.clamp_max(0.4)).all()


def test_a_spectrum_of_flat_inputs_is_refused_by_name(linear):
    model, images, labels, _, _ = linear
    with pytest.raises(bp.SpecError, match=r"certified_spectrum needs images .* \(4, 64\)"):
        bp.certified_spectrum(model, images.flatten(1), labels, 2)


PERTURBATIONS = [
    bp.L2(torch.tensor([0.1, 0.2, 0.3])),
    bp.Box(0.2, torch.linspace(0.5, 0.7, 3).view(3, 1, 1, 1)),
    bp.Fourier(bp.lowpass(2), pixel_eps=[0.1, 0.2, 0.3]),
    bp.Fourier(bp.lowpass(2), amplitude=(0.01, 0.02), phase=(0, 1)),
    bp.Cosine(bp.lowpass(2), eps=torch.linspace(0.1, 0.3, 3).view(3, 1, 1, 1)),
    bp.Filter(bp.lowpass(2), (0.5, 1.1), (-0.1, 0.1)),
    bp.AmplitudeMix(torch.linspace(0, 1, 192).view(3, 1, 8, 8), bp.lowpass(2), (0, 0.5)),
    [bp.Rotate(10, 20), bp.Scale(0.7, 1.1), bp.Translate((-1, 0.3)), bp.Shear(-0.2, -0.1)],
    [bp.GaussianBlur(0.1, 0.3), bp.Kernel(bp.box_blur()), bp.Light((0.7, 1.1), (0, 0.1))],
]


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_growth_is_nested_and_keeps_each_inputs_own_set(perturbation):
    spec = bp.Spec(torch.rand(3, 1, 8, 8), [0, 1, 2], perturbation, bp.Target([1, 2, 0]))
    whole = spec.pipeline(spec.images.device).region[torch.tensor([2, 0])]
    specs = [bp.grown(spec, factor, [2, 0]) for factor in (0, 0.5, 1, 8)]
    _, half, same, large = (s.pipeline(spec.images.device).region for s in specs)
    assert torch.equal(same.lower, whole.lower) and torch.equal(same.upper, whole.upper)
    for inner, outer in ((half, same), (same, large)):
        assert (outer.lower <= inner.lower).all() and (inner.upper <= outer.upper).all()
        assert (outer.upper - outer.lower).sum() > (inner.upper - inner.lower).sum()
    assert specs[0].property.target.tolist() == [0, 1]


def test_a_range_grows_from_its_mildest_point():
    spec = bp.Spec(torch.rand(1, 1, 8, 8), [0], [bp.Rotate(10, 20), bp.Scale(0.75, 1.5)])
    assert bp.grown(spec, 2).perturbations == (bp.Rotate(10, 30), bp.Scale(0.5, 2))


def test_whatever_takes_a_specification_refuses_a_bare_perturbation(tmp_path):
    net, bare = torch.nn.Linear(2, 2).eval(), bp.Linf(0.1)
    for call in (
        lambda: bp.certified_radius(net, bare),
        lambda: minima(net, bare),
        lambda: export_vnnlib(net, bare, tmp_path / "stem"),
        lambda: bp.write_report(tmp_path / "page.html", net, bare, []),
    ):
        with pytest.raises(bp.SpecError, match="must be a Spec"):
            call()
