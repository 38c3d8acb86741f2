"""Frequency and kernel steps enclose their true maps, alone and after other steps."""

import numpy as np
import pytest
import torch

import boundprop as bp
from boundprop.rounding import Precision

IMAGES, OTHERS = torch.from_numpy(np.random.default_rng(0).random((2, 2, 3, 9, 10)))
LOW, FULL = bp.lowpass(2), bp.highpass(0)
STEPS = {
    "discs": bp.Fourier(LOW, pixel_eps=0.1),
    "wide discs": bp.Fourier(FULL, pixel_eps=0.1),
    "wide boxes": bp.Fourier(FULL, pixel_eps=0.1, norm="box", channels="independent"),
    "ball": bp.Fourier(LOW, 0.02, norm="l2", resolution=2),
    "wide ball": bp.Fourier(bp.highpass(1), 0.02, norm="l2"),
    "sectors": bp.Fourier(LOW, amplitude=(0.01, 0.02), phase=(3, 4), channels="independent"),
    "wide sectors": bp.Fourier(FULL, amplitude=(0, 0.002), phase=(0, 0.1)),
    "multiply": bp.Fourier(LOW, 0.05, mode="multiply"),
    "wide multiply": bp.Fourier(FULL, 0.002, mode="multiply", channels="independent"),
    "cosine": bp.Cosine(bp.lowpass(3), pixel_eps=0.1),
    "wide cosine": bp.Cosine(FULL, 0.3, norm="l2"),
    "gains": bp.Filter(LOW, (0.8, 1.1)),
    "filter": bp.Filter(LOW, (0.8, 1.1), (-0.2, 0.3), "independent"),
    "full filter": bp.Filter(FULL, (0.9, 1.1), (-0.1, 0.1)),
    "wide filter": bp.Filter(FULL, (0.9, 1.1), (-0.1, 0.1), "independent"),
    "blur from 0": bp.GaussianBlur(0, 0.7),
    "blur zeros": bp.GaussianBlur(0.2, 3, "zeros"),
    "blur replicate": bp.GaussianBlur(0.9, 1, "replicate"),
    "no blur": bp.GaussianBlur(0, 0),
    "motion": bp.Kernel(bp.motion_blur(5, 20), (0.2, 0.9), "replicate"),
    "sharpen": bp.Kernel(bp.sharpen(), (-0.1, 1.2), "zeros"),
    "l1": bp.L1(0.5),
    "l2": bp.L2(0.5),
}
BEFORE = {
    "alone": [],
    "after mixing": [bp.AmplitudeMix(OTHERS, bp.lowpass(3), (0.1, 0.4))],
    "after a rotation and noise": [bp.Rotate(-2, 3), bp.Linf(0.01)],
}


def enclosures(perturbations, dtype, shrink, images=IMAGES, count=12):
    """Enclosures over boxes around random members, and those members' offsets and true images."""
    pipeline = bp.Spec(images, None, perturbations, clip=None).pipeline(images.device)
    index = torch.arange(count, device=images.device) % len(images)
    region, generator = pipeline.region[index], torch.Generator().manual_seed(0)
    points, middle = region.sample(generator), (region.lower + region.upper) / 2
    points[::2] = region.project(middle + 9 * (points - middle))[::2]
    lower, upper = (torch.lerp(points, end, shrink) for end in (region.lower, region.upper))
    cells = pipeline.cells(index, lower, upper, Precision(dtype, dtype))
    enclosure = pipeline.enclose(index, pipeline.parameters(cells), "closed")
    parts = zip(pipeline.steps, cells, points.split(region.sizes, 1), strict=True)
    offsets = [part - cell.centre for step, cell, part in parts if step.narrow]
    return enclosure, torch.cat([points[:, :0], *offsets], 1), pipeline.apply(points, index)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_enclosure_holds(step, before, dtype):
    for shrink in (1.0, 0.05, 0.0):
        enclosure, offsets, truth = enclosures([*before, step], dtype, shrink)
        assert enclosure.centre.dtype == enclosure.generators.dtype == enclosure.dtype == dtype
        linear = (enclosure.generators * offsets[..., None, None, None]).sum(1)
        assert ((truth - enclosure.centre - linear).abs() <= enclosure.error).all()
    assert enclosure.error.max() < {torch.float32: 1e-3, torch.float64: 1e-10}[dtype]


@pytest.mark.parametrize("name", ["discs", "sectors", "multiply", "cosine", "gains", "filter"])
def test_a_narrow_step_loses_only_rounding(name):
    assert enclosures(STEPS[name], torch.float64, 1.0)[0].error.max() < 1e-12


def test_a_wide_band_stays_within_pixel_eps():
    assert enclosures(STEPS["wide discs"], torch.float32, 1.0)[0].error.max() < 0.10001


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_gradients_reach_the_parameters(step):
    pipeline = bp.Spec(IMAGES, None, step).pipeline(IMAGES.device)
    parameters = pipeline.region.sample(torch.Generator()).float().requires_grad_()
    pipeline.apply(parameters, torch.arange(2)).square().sum().backward()
    assert parameters.grad.isfinite().all()
    assert parameters.grad.any() or step is STEPS["no blur"]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_nothing_is_made_on_the_default_device(step):
    expected = enclosures([*BEFORE["after mixing"], step], torch.float32, 0.5)[2]
    with torch.device("meta"):
        found = enclosures([*BEFORE["after mixing"], step], torch.float32, 0.5)[2]
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["discs", "wide boxes", "sectors", "wide sectors", "wide cosine"])
def test_an_encoders_transpose_is_its_adjoint(name):
    (step,) = bp.Spec(IMAGES, None, STEPS[name]).pipeline(IMAGES.device).steps
    parameters, rows = step.region.sample(torch.Generator()), OTHERS
    for layer in reversed(step.encoder):
        (rows,) = layer.transpose(rows)
    delta = step.apply(IMAGES, parameters, torch.arange(2)) - IMAGES
    assert torch.allclose((rows * parameters).sum(1), (OTHERS * delta).sum((1, 2, 3)))


@pytest.mark.parametrize(("band", "side"), [(FULL, 64), (bp.lowpass(4), 224)])
def test_large_cases_need_no_large_matrix(band, side):
    images = torch.full((1, 3, side, side), 0.5)
    (step,) = bp.Spec(images, None, bp.Fourier(band, pixel_eps=0.1)).pipeline(images.device).steps
    weights = sum(layer.weight.value.numel() for layer in step.encoder if hasattr(layer, "weight"))
    assert weights < 50 * side**2
