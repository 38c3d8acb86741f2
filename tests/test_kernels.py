"""Kernels against scipy.ndimage."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import boundprop as bp
from boundprop.rounding import Precision

MODES = {"circular": "wrap", "zeros": "constant", "replicate": "nearest"}
IMAGES = np.random.default_rng(0).random((1, 2, 7, 10))
FIRST = torch.arange(1)


def bound(perturbation, images=IMAGES):
    return bp.Spec(images, None, perturbation, clip=None).pipeline(torch.device("cpu"))


def at(pipeline, value):
    return pipeline.apply(torch.tensor([[value]], dtype=torch.float64), FIRST).numpy()


def enclosed(perturbation, images=IMAGES, dtype=torch.float64):
    pipeline, precision = bound(perturbation, images), Precision(dtype, dtype)
    cells = pipeline.cells(FIRST, pipeline.region.lower, pipeline.region.upper, precision)
    return pipeline.enclose(FIRST, pipeline.parameters(cells), "closed")


@pytest.mark.parametrize("padding", MODES)
@pytest.mark.parametrize(("size", "radius"), [(None, 12), (3, 1), (1, 0)])
def test_gaussian_blur_equals_scipy(padding, size, radius):
    pipeline = bound(bp.GaussianBlur(0, 3, padding, size))
    for sigma in (0, 0.01, 0.4, 1.1, 3):
        expected = ndimage.gaussian_filter(
            IMAGES, sigma, mode=MODES[padding], radius=radius, axes=(2, 3)
        )
        assert np.allclose(at(pipeline, sigma), expected, atol=1e-14, rtol=0)


def test_gaussian_blur_has_a_gradient_at_zero():
    sigma = torch.zeros(1, 1, requires_grad=True)
    bound(bp.GaussianBlur(0, 1)).apply(sigma, FIRST).sum().backward()
    assert sigma.grad.item() == 0


@pytest.mark.parametrize("sigma", [0.3, 0.8, 2])
def test_the_remainder_of_a_blur_is_quadratic(sigma):
    wide, narrow = (
        enclosed(bp.GaussianBlur(sigma, sigma + width, size=9)).error.max()
        for width in (1e-2, 1e-3)
    )
    assert 80 < wide / narrow < 120 and wide < 1e-3


@pytest.mark.parametrize("padding", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_blur_is_enclosed_between_its_knots(padding, dtype, noise):
    """A bright spot, and noise that fights it, are the hardest cases."""
    spot = np.zeros((1, 2, 7, 10))
    spot[0, 0, 3, 4], spot[0, 1] = 1, 1
    moved = torch.from_numpy(spot + noise * (2 * spot - 1))
    for lo, hi in [(0, 0.1), (0, 0.5), (0, 8), (0.25, 0.45), (0.4, 0.41), (0.5, 2), (1, 1 + 1e-9)]:
        blur = bp.GaussianBlur(lo, hi, padding)
        form = enclosed([bp.Linf(noise), blur] if noise else blur, spot, dtype)
        sigma = torch.linspace(lo, hi, 199, dtype=torch.float64)[:, None]
        truth = bound(blur).steps[0].apply(moved, sigma, FIRST)
        offsets = sigma - torch.tensor(lo / 2 + hi / 2, dtype=dtype)
        line = form.centre + form.generators[:, 0] * offsets[..., None, None]
        assert ((truth - line).abs() <= form.error).all()


def test_a_blur_between_two_sigmas_escapes_their_box_but_not_the_enclosure():
    blur = bp.GaussianBlur(0.5, 3, size=5)
    pipeline = bound(blur)
    first, between, last = (np.fft.fft2(at(pipeline, sigma)).real for sigma in (0.5, 1.3, 3))
    assert ((between - first) * (between - last) > 1e-6).any()
    lower, upper = (end.numpy() for end in enclosed(blur).bounds())
    for sigma in np.linspace(0.5, 3, 30):
        assert (lower <= at(pipeline, sigma)).all() and (at(pipeline, sigma) <= upper).all()


@pytest.mark.parametrize("padding", MODES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (17, 3)])
def test_a_kernel_is_a_true_convolution(padding, shape):
    kernel = np.random.default_rng(1).normal(size=shape)
    convolved = ndimage.convolve(IMAGES, kernel[None, None], mode=MODES[padding])
    perturbation = bp.Kernel(kernel, (0, 0.5), padding)
    assert np.allclose(at(bound(perturbation), 0.3), 0.7 * IMAGES + 0.3 * convolved)
    assert enclosed(perturbation).error.max() < 1e-12


def test_ready_made_kernels():
    for kernel in (bp.box_blur(5), bp.sharpen(), bp.motion_blur(7, 30), bp.motion_blur(1)):
        assert kernel.sum().item() == pytest.approx(1)
    line = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 0, 0]]).double() / 3
    assert torch.equal(bp.motion_blur(3), line) and torch.equal(bp.motion_blur(3, 90), line.T)
    rising = bp.motion_blur(3, 45)
    assert rising[0, 2] > 0 and rising[0, 0] == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bp.GaussianBlur(-1, 1), "-1"),
        (lambda: bp.GaussianBlur(2, 1), "empty"),
        (lambda: bp.GaussianBlur(0, 1, "reflect"), "'reflect'"),
        (lambda: bp.GaussianBlur(0, 1, size=4), "not 4"),
        (lambda: bp.GaussianBlur(0, 1e9), "taps"),
        (lambda: bp.Kernel(np.ones((2, 3))), "not 2"),
        (lambda: bp.Kernel([1, 2, 1]), r"\(3,\)"),
        (lambda: bp.Kernel([[np.nan]]), "nan"),
        (lambda: bp.Kernel(bp.sharpen(), 0.5), "pair"),
        (lambda: bp.motion_blur(4), "not 4"),
        (lambda: bp.box_blur(0), "not 0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(bp.SpecError, match=message):
        make()
