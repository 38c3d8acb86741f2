"""What the geometric and light perturbations mean, and what they refuse."""

import math

import numpy as np
import pytest
import scipy.ndimage
import torch
from torch.nn.functional import grid_sample

import boundprop as bp

CPU = torch.device("cpu")


def pipeline(images, perturbations, **options):
    return bp.Spec(images, None, perturbations, **options).pipeline(CPU)


def applied(images, perturbations, **options):
    """The images under perturbations whose ranges are single numbers."""
    steps = pipeline(images, perturbations, **options)
    return steps.apply(steps.region.lower, torch.arange(len(images)))


def dot(row, column, size=7):
    image = torch.zeros(1, 1, size, size, dtype=torch.float64)
    image[0, 0, row, column] = 1
    return image


COMPOSITION = [
    bp.Shear(0.2, 0.2),
    bp.Rotate(25, 25),
    bp.Translate(x=(1.3, 1.3), y=(-0.6, -0.6)),
    bp.Scale(0.8, 0.8),
]


def composed_inverse():
    cos, sin = math.cos(math.radians(25)), math.sin(math.radians(25))
    shear = np.array([[1, 0.2, 0], [0, 1, 0], [0, 0, 1]])
    rotate = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    translate = np.array([[1, 0, 1.3], [0, 1, -0.6], [0, 0, 1]])
    return np.linalg.inv(np.diag([0.8, 0.8, 1]) @ translate @ rotate @ shear)


def sources(height, width):
    y, x = np.mgrid[:height, :width]
    centred = np.stack([x - (width - 1) / 2, y - (height - 1) / 2, np.ones_like(x)], -1)
    return (centred @ composed_inverse().T)[..., :2]


@pytest.mark.parametrize(("height", "width"), [(8, 8), (5, 7), (6, 3)])
def test_warp_agrees_with_grid_sample(height, width):
    images = torch.rand(1, 3, height, width, dtype=torch.float64)
    grid = torch.tensor(sources(height, width) * 2 / [width - 1, height - 1])[None]
    expected = grid_sample(images, grid, padding_mode="zeros", align_corners=True)
    torch.testing.assert_close(applied(images, COMPOSITION), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("height", "width"), [(8, 8), (5, 7), (1, 6), (4, 1), (1, 1)])
def test_warp_agrees_with_scipy(height, width):
    images = torch.rand(1, 1, height, width, dtype=torch.float64)
    x, y = np.moveaxis(sources(height, width), -1, 0)
    where = [y + (height - 1) / 2, x + (width - 1) / 2]
    expected = scipy.ndimage.map_coordinates(images[0, 0], where, order=1, mode="grid-constant")
    np.testing.assert_allclose(applied(images, COMPOSITION)[0, 0], expected, atol=1e-13)


def test_rotation_agrees_with_scipys_own():
    images = torch.rand(1, 1, 6, 9, dtype=torch.float64)
    expected = scipy.ndimage.rotate(images[0, 0], 20, reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(applied(images, bp.Rotate(20, 20))[0, 0], expected, atol=1e-13)


@pytest.mark.parametrize(
    ("perturbations", "before", "after"),
    [
        (bp.Rotate(90, 90), (3, 5), (1, 3)),  # from the right to the top
        (bp.Translate(x=(2, 2)), (3, 3), (3, 5)),  # whole pixels, where DeepG's files have halves
        (bp.Translate(y=(1, 1)), (3, 3), (4, 3)),
        (bp.Scale(2, 2), (2, 4), (1, 5)),
        (bp.Shear(1, 1), (5, 3), (5, 5)),
        ([bp.Translate(x=(2, 2)), bp.Rotate(90, 90)], (3, 3), (1, 3)),
        ([bp.Rotate(90, 90), bp.Translate(x=(2, 2))], (3, 3), (3, 5)),
    ],
)
def test_directions(perturbations, before, after):
    assert applied(dot(*before), perturbations)[0, 0, *after] == pytest.approx(1)


@pytest.mark.parametrize("alone", COMPOSITION)
def test_a_transform_means_the_same_alone_and_in_a_composition(alone):
    images = torch.rand(1, 1, 6, 7)
    torch.testing.assert_close(applied(images, alone), applied(images, [alone, bp.Scale(1, 1)]))


def test_neighbours_interpolate_once_and_light_keeps_them_apart():
    images = torch.rand(1, 1, 6, 6, dtype=torch.float64)
    there, back = bp.Rotate(30, 30), bp.Rotate(-30, -30)
    torch.testing.assert_close(applied(images, [there, back]), images)
    twice = applied(applied(images, there), back)
    torch.testing.assert_close(applied(images, [there, bp.Light(), back]), twice)


def test_light_is_clipped():
    images, light = torch.tensor([[0.0, 0.4, 0.9]]).double(), bp.Light((2, 2), (-0.1, -0.1))
    torch.testing.assert_close(applied(images, light), (2 * images - 0.1).clamp(0, 1))
    torch.testing.assert_close(applied(images, light, clip=None), 2 * images - 0.1)


def test_the_zeros_outside_are_clipped_too():
    images = torch.full((1, 1, 3, 3), 0.75)
    assert applied(images, bp.Translate(x=(5, 5)), clip=(0.5, 1)).unique().tolist() == [0.5]


def test_parameters_have_names_and_a_neutral_value():
    steps = pipeline(dot(1, 1), [*COMPOSITION, bp.Rotate(1, 1), bp.Light(), bp.Rotate(2, 2)])
    described = steps.describe(steps.region.lower[0], 0)
    names = "shear angle x y scale angle_2 contrast brightness angle_3"
    assert list(described) == names.split()
    assert list(described.values()) == [0.2, 25, 1.3, -0.6, 0.8, 1, 1, 0, 2]
    index = torch.tensor([0])
    neutral = torch.cat([step.neutral(index) for step in steps.steps], 1)
    torch.testing.assert_close(steps.apply(neutral, index), dot(1, 1))


def test_a_grain_moves_the_farthest_pixel_by_a_fifth():
    (step,) = pipeline(torch.rand(1, 1, 21, 21), [bp.Rotate(-5, 5), bp.Translate()]).steps
    assert step.grain().tolist() == pytest.approx([math.degrees(0.04), 0.4, 0.4])


def test_the_warp_is_differentiable_in_its_parameters():
    steps = pipeline(torch.rand(1, 2, 4, 5), [*COMPOSITION, bp.Light((0.5, 0.5), (0.1, 0.1))])
    point = (steps.region.lower + 0.0123).requires_grad_()
    assert torch.autograd.gradcheck(lambda t: steps.apply(t, torch.tensor([0])), point)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bp.Rotate(5, -5), "lo = 5.0 exceeds hi = -5.0"),
        (lambda: bp.Shear(0, math.nan), "Shear must be finite, but holds nan"),
        (lambda: bp.Translate(y=(0, math.inf)), "y must be finite"),
        (lambda: bp.Translate(x=2), "x must be a pair"),
        (lambda: bp.Scale(-0.05, 0.05), "holds 0"),
        (lambda: bp.Scale(0, 1), "holds 0"),
        (lambda: bp.Light(contrast=(1.1, 0.9)), "contrast is an empty range"),
        (lambda: bp.Light(brightness="dim"), "brightness must be a number"),
        (lambda: bp.Spec(torch.rand(2, 5), None, bp.Rotate(0, 1)), r"not \(2, 5\)"),
        (lambda: bp.planes(dot(1, 1), bp.Rotate(0, 1e300)), r"not 1e\+300"),
        (lambda: bp.planes(dot(1, 1), bp.Linf(0.1)), "not Linf"),
        (lambda: bp.planes(dot(1, 1), bp.Rotate(0, 1), method="LP"), "not 'LP'"),
        (lambda: bp.planes(dot(1, 1), bp.Rotate(0, 1), samples=0), "samples must be"),
        (lambda: bp.planes(dot(1, 1), bp.Rotate(0, 1), samples=10**9), "at most 100,000"),
        (lambda: bp.planes(dot(1, 1), bp.Rotate(0, 1), tolerance=-1), "must not be negative"),
        (lambda: bp.planes(dot(1, 1), bp.Rotate(0, 1), "closed").at([0, 1]), "2 values"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(bp.SpecError, match=message):
        build()
