"""Every relaxation of a warp holds, and each is as tight as it claims."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boundprop as bp
from boundprop.rounding import Precision, floor
from boundprop.specs.geometry import lp, warp
from boundprop.specs.geometry.interval import extremes
from boundprop.specs.geometry.mean_value import mean_value_form

CPU = torch.device("cpu")
METHODS = ("closed", "interval", "lp")
DTYPES = (torch.float32, torch.float64)
# The reference is itself computed in float64. The tests against fractions allow nothing.
REFERENCE_ERROR = 1e-13


def ranges(middle, width):
    """From a point to the whole `width`, anywhere in `middle`, and often on round numbers."""
    starts = st.floats(*middle) | st.sampled_from([middle[0], sum(middle) / 2])
    shares = st.sampled_from([0, 1e-6, 0.003, 0.02, 0.05, 0.1, 0.3, 1])
    return st.builds(lambda lo, share: (lo, lo + share * width), starts, shares)


SPATIAL = st.one_of(
    ranges((-180, 180), 360).map(lambda r: bp.Rotate(*r)),
    st.builds(bp.Translate, ranges((-2, 2), 12), ranges((-2, 2), 12)),
    ranges((0.5, 1.5), 3).map(lambda r: bp.Scale(*r)),
    ranges((-1.5, -0.5), 0.4).map(lambda r: bp.Scale(*r)),
    ranges((-1, 1), 2).map(lambda r: bp.Shear(*r)),
)
LIGHT = st.builds(bp.Light, ranges((0.5, 1.5), 1), ranges((-0.2, 0.2), 0.5))
NOISE = st.sampled_from([bp.Linf(0.03), bp.Fourier(bp.lowpass(2), eps=0.02, norm="box")])


@st.composite
def pictures(draw):
    shape = (1, draw(st.integers(1, 2)), draw(st.integers(1, 6)), draw(st.integers(2, 7)))
    torch.manual_seed(draw(st.integers(0, 99)))
    images = torch.rand(shape, dtype=torch.float64)
    return images.round() if draw(st.booleans()) else images


def enclosure(steps, method, dtype, index=None, box=None):
    """The enclosure before the last clip, and its parameters."""
    index = torch.tensor([0]) if index is None else index
    box = box or (steps.region.lower[index], steps.region.upper[index])
    parameters = steps.parameters(steps.cells(index, *box, Precision(dtype, dtype)))
    return steps.enclose(index, parameters, method), parameters


def crossings(step, starts, ends):
    """On each segment of parameters, a point where some pixel's source meets a grid line."""
    pixel, rows = torch.randint(step.grid.shape[1], (len(starts),)), torch.arange(len(starts))
    offset = (torch.tensor(step.size[::-1]) - 1) / 2

    def source(t):
        points = step.grid.T[pixel, :, None]
        for k, motion in reversed(list(enumerate(step.motions))):
            points = motion.inverse(t[:, k]) @ points
        return (points[:, :2, 0] + offset)[rows, rows % 2]

    line = ((source(starts) + source(ends)) / 2).round()
    side = source(starts) < line
    for _ in range(24):
        middle = (starts + ends) / 2
        same = ((source(middle) < line) == side)[:, None]
        starts, ends = torch.where(same, middle, starts), torch.where(same, ends, middle)
    return starts


def probes(steps):
    """Dense samples, faces, corners and grid crossings of the parameters."""
    lower, upper = steps.region.lower[0], steps.region.upper[0]
    share = torch.rand(3, 200, len(lower), dtype=torch.float64)
    share = torch.cat([share[0], (share[1] * 2 - 0.5).clamp(0, 1), share[2].round()])
    points = torch.lerp(lower, upper, share)
    for step, part in zip(steps.steps, points.split(steps.region.sizes, 1), strict=True):
        if isinstance(step, warp.Warp):
            part[100:300] = crossings(step, part[100:300], part[400:])
    return points.clamp(lower, upper)


def check_enclosure(images, perturbations, method, dtype):
    steps = bp.Spec(images, None, perturbations).pipeline(CPU)
    form, parameters = enclosure(steps, method, dtype)
    form = form if steps.clips[-1] is None else form.through(steps.clips[-1])
    points = probes(steps)
    parts = zip(points.split(steps.region.sizes, 1), parameters, strict=True)
    offsets = sum((t - p.centre) @ p.generators[0].double().T for t, p in parts)
    plane = form.centre + torch.tensordot(offsets, form.generators[0].double(), 1)
    truth = steps.apply(points, torch.zeros(len(points), dtype=torch.long))
    assert form.dtype == form.centre.dtype == form.generators.dtype == dtype
    assert ((truth - plane).abs() <= form.error.double() + REFERENCE_ERROR).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("method", "cases"), [("closed", 50), ("interval", 15), ("lp", 8)])
def test_enclosures_hold(method, cases, dtype):
    @settings(max_examples=cases)
    @given(
        pictures(),
        st.lists(LIGHT | NOISE, max_size=1),
        st.lists(SPATIAL, min_size=1, max_size=3),
        st.lists(LIGHT | NOISE, max_size=1),
    )
    def check(images, before, spatial, after):
        check_enclosure(images, before + spatial + after, method, dtype)

    check()


HARD = {
    "a full turn": [bp.Rotate(-180, 180)],
    "many turns away": [bp.Rotate(36000, 36004)],
    "lopsided": [bp.Rotate(-1, 9), bp.Scale(1, 1.1), bp.Light((0.9, 1.3), (0, 0.1))],
    "leaving the frame": [bp.Translate(x=(3, 40), y=(-0.2, 0.1))],
    "a scale that rounds to 0": [bp.Scale(1e-30, 1)],
    "two warps": [bp.Rotate(0, 5), bp.Light((0.9, 1.1)), bp.Shear(-0.1, 0)],
    "light alone": [bp.Light((-0.5, 2), (-0.3, 0.3))],
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", HARD)
def test_enclosures_hold_in_hard_cases(case, method):
    check_enclosure(torch.rand(1, 1, 5, 8), HARD[case], method, torch.float32)


@pytest.mark.parametrize("method", METHODS)
def test_enclosures_hold_after_wide_noise(method):
    perturbations = [bp.Light((0.9, 1)), bp.Linf(0.02), bp.Rotate(2, 6), bp.Linf(0.01)]
    check_enclosure(torch.rand(1, 1, 9, 10), perturbations, method, torch.float32)


def test_each_term_of_the_closed_form_is_covered_on_its_own():
    basis = torch.tensor([[1.0, 1, 1], [-1, 0, 1], [1, 0, 1]])
    images = torch.einsum("iy,jx->ijyx", basis, basis).reshape(1, 9, 3, 3) / 2 + 0.5
    check_enclosure(images, bp.Translate((-0.4, 0.4), (-0.3, 0.3)), "closed", torch.float32)


def check_planes(images, perturbations, method, **options):
    planes = bp.planes(images, perturbations, method, **options)
    steps = bp.Spec(images, None, perturbations).pipeline(CPU)
    points = probes(steps)
    truth = steps.apply(points, torch.zeros(len(points), dtype=torch.long))
    lower = planes.lower_bias + torch.tensordot(points, planes.lower_slopes[0], 1)
    upper = planes.upper_bias + torch.tensordot(points, planes.upper_slopes[0], 1)
    assert (lower <= truth + REFERENCE_ERROR).all()
    assert (truth <= upper + REFERENCE_ERROR).all()
    return planes


@settings(max_examples=12)
@given(pictures(), st.lists(SPATIAL, min_size=1, max_size=2), st.lists(LIGHT, max_size=1))
def test_planes_hold_and_the_lp_is_no_looser_than_the_closed_form(images, spatial, light):
    closed, _, fitted = (check_planes(images, spatial + light, m, samples=16) for m in METHODS)
    assert (fitted.gap <= closed.gap + 1e-9).all()


@pytest.mark.parametrize("case", HARD)
def test_planes_hold_in_hard_cases(case):
    check_planes(torch.rand(1, 1, 4, 5), HARD[case], "lp", samples=16, breadth=4)


@pytest.mark.parametrize("answer", [0.0, 7.0, math.nan])
def test_planes_hold_whatever_the_solver_returns(monkeypatch, answer):
    def wrong(columns, costs):
        return answer * torch.randn(len(costs), columns.shape[1], dtype=costs.dtype)

    monkeypatch.setattr(lp, "_multipliers", wrong)
    check_planes(torch.rand(1, 1, 5, 5), bp.Rotate(-40, 30), "lp")
    check_enclosure(torch.rand(1, 1, 5, 5), bp.Rotate(-40, 30), "lp", torch.float32)


def exact_pixel(image, x, y):
    nodes = itertools.product(range(image.shape[0]), range(image.shape[1]))
    hats = ((max(0, 1 - abs(x - j)) * max(0, 1 - abs(y - i)), image[i, j]) for i, j in nodes)
    return sum(weight * Fraction(value.item()) for weight, value in hats if weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", [0, 1e-7, 0.01])
@pytest.mark.parametrize("start", [(0.7, 0.1, -0.3, 0.3, 1.1, 0.1), (1, 1, 0, 0, 1, 0)])
def test_rounding_is_covered_in_exact_arithmetic(start, width, method, dtype):
    images = torch.rand(1, 1, 3, 5, dtype=torch.float64)
    scale, x, y, shear, contrast, brightness = spans = [(lo, lo + width) for lo in start]
    moves = [bp.Scale(*scale), bp.Translate(x, y), bp.Shear(*shear), bp.Light(contrast, brightness)]
    form, parameters = enclosure(
        bp.Spec(images, None, moves, clip=None).pipeline(CPU), method, dtype
    )
    centre = torch.cat([p.centre[0] for p in parameters]).tolist()
    for corner in list(itertools.product(*spans))[::21]:
        s, dx, dy, m, a, b = t = [Fraction(value) for value in corner]
        for i, j in itertools.product(range(3), range(5)):
            column, row = (j - 2 - m * (i - 1) - dx) / s + 2, (i - 1 - dy) / s + 1
            terms = zip(form.generators[0, :, 0, i, j].tolist(), t, centre, strict=True)
            plane = sum(Fraction(g) * (value - Fraction(c)) for g, value, c in terms)
            plane += Fraction(form.centre[0, 0, i, j].item())
            truth = a * exact_pixel(images[0, 0], column, row) + b
            assert abs(truth - plane) <= Fraction(form.error[0, 0, i, j].item())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
def test_a_single_angle_costs_only_rounding(dtype, limit):
    images = torch.rand(1, 1, 28, 28, dtype=torch.float64)
    form, _ = enclosure(bp.Spec(images, None, bp.Rotate(90, 90)).pipeline(CPU), "closed", dtype)
    assert ((form.centre - images.rot90(1, (2, 3))).abs() <= form.error).all()
    assert form.error.max() < limit


@pytest.mark.parametrize("method", METHODS)
def test_a_blank_background_has_no_error(method):
    images = torch.zeros(1, 1, 12, 12)
    images[..., 5:7, 5:7] = 1
    steps = bp.Spec(images, None, bp.Rotate(-2, 2)).pipeline(CPU)
    form, _ = enclosure(steps, method, torch.float32)
    assert form.deviation[..., :3].max() <= 2 * floor(torch.float32)


def test_the_closed_form_shrinks_faster_than_the_box():
    images = torch.rand(1, 3, 16, 16)
    wide, narrow = (bp.planes(images, bp.Rotate(20, 20 + w), "closed").gap.mean() for w in (2, 0.2))
    assert narrow < wide / 70


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_is_a_loop_over_its_boxes(monkeypatch, method):
    spec = bp.Spec(torch.rand(3, 2, 4, 5), None, [bp.Rotate(-40, 40), bp.Light((0.9, 1))])
    steps, index = spec.pipeline(CPU), torch.tensor([2, 0, 2])
    box = steps.region.lower[index], steps.region.upper[index].clone()
    box[1][:, 0] = torch.tensor([-38, 40, -20])
    whole, _ = enclosure(steps, method, torch.float64, index, box)
    monkeypatch.setattr(warp, "MOST_KEPT", 0)
    monkeypatch.setattr(warp, "CHUNK", 1)
    chunked, _ = enclosure(steps, method, torch.float64, index, box)
    last, _ = enclosure(steps, method, torch.float64, index[2:], (box[0][2:], box[1][2:]))
    torch.testing.assert_close(chunked.bounds(), whole.bounds())
    torch.testing.assert_close(last.bounds(), whole[2:].bounds())


@pytest.mark.parametrize("method", ["closed", "interval"])
@pytest.mark.parametrize("before", [[], [bp.Light((0.8, 0.9))]])
def test_enclosures_are_differentiable_in_the_image(before, method):
    def bounds(images):
        steps = bp.Spec(images, None, [*before, bp.Rotate(3, 40)], clip=None).pipeline(CPU)
        return enclosure(steps, method, torch.float64)[0].bounds()

    images = torch.rand(1, 1, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(bounds, images, fast_mode=True)


@pytest.mark.parametrize("width", [0.3, 2, 4, 9, 20])
def test_the_interval_is_the_range_of_a_small_box_and_covers_a_large_one(width):
    images = torch.rand(1, 1, 14, 17, dtype=torch.float64)
    lower = torch.rand(2, 40, dtype=torch.float64) * 18 - 4
    upper = lower + width * torch.rand(2, 40)
    least, most = extremes(images, torch.zeros(40, dtype=torch.long), lower, upper)
    lines = torch.arange(-5.0, 36).double().clamp(lower[..., None], upper[..., None])
    across, down = (
        (1 - (points[..., None] - torch.arange(n)).abs()).relu()
        for points, n in zip(lines, (17, 14), strict=True)
    )
    values = (down @ images[0] @ across.mT).flatten(1)
    slack = torch.cat([values.amin(1) - least[:, 0], most[:, 0] - values.amax(1)])
    assert slack.min() >= -REFERENCE_ERROR
    assert width > 4 or slack.max() < 1e-12


def mean_value_of(row, lo, hi):
    """The mean-value form of the first pixel of a row, as its source runs from lo to hi."""
    images = torch.tensor(row, dtype=torch.float64).view(1, 1, 1, -1)
    (step,) = bp.Spec(images, None, bp.Translate(x=(-hi, -lo))).pipeline(CPU).steps
    centre, radius = images.new_tensor([[[-(lo + hi) / 2, 0]], [[(hi - lo) / 2, 0]]])
    sources = step.maps(centre, radius).of_each(step.grid.T[:1])
    return [end.item() for end in mean_value_form(images, torch.tensor([0]), sources).bounds()]


def test_the_mean_value_form_takes_the_whole_distance_from_the_centre():
    assert mean_value_of([0, 1], 0.1, 0.9) == pytest.approx([0.1, 0.9])


def test_the_mean_value_form_covers_every_cell_that_it_touches():
    lower, upper = mean_value_of([0, 0, 0, 0, 1, 0, 0, 0], 0.5, 5.5)
    assert lower <= 0
    assert upper >= 1


@pytest.mark.parametrize("dimension", [1, 3])
def test_the_lp_finds_cvxpys_optimum(dimension):
    import cvxpy

    points = lp.sample_points(dimension, 60)
    values = torch.sin(3 * torch.randn(3, dimension, dtype=torch.float64) @ points.T + 1)
    below = values - lp.lower_slopes(points, values) @ points.T
    around = values - lp.parallel_slopes(points, values) @ points.T
    for k, f in enumerate(values.numpy()):
        slopes, bias, gap = cvxpy.Variable(dimension), cvxpy.Variable(), cvxpy.Variable()
        plane = points.numpy() @ slopes + bias
        volume = cvxpy.Problem(cvxpy.Minimize(cvxpy.mean(f - plane)), [plane <= f]).solve()
        assert np.mean(f) - below[k].min().item() == pytest.approx(volume, abs=1e-6)
        width = cvxpy.Problem(cvxpy.Minimize(gap), [plane <= f, f <= plane + gap]).solve()
        assert (around[k].max() - around[k].min()).item() == pytest.approx(width, abs=1e-6)


def test_the_lp_converges_to_the_best_planes():
    images, rotate = torch.rand(1, 1, 5, 6), bp.Rotate(-25, 35)
    share = torch.linspace(-1, 1, 2001, dtype=torch.float64)[:, None]
    steps = bp.Spec(images, None, rotate).pipeline(CPU)
    values = steps.apply(5 + 30 * share, torch.zeros(2001, dtype=torch.long)).flatten(1).T
    # The best line meets the convex hull above the centre, and so lies on a chord across it.
    left, right = -share[:1000], share[1001:].T
    chords = ((v[:1000, None] * right + v[1001:] * left) / (left + right) for v in values)
    ends = [
        (c.max().maximum(v[1000]), c.min().minimum(v[1000]))
        for c, v in zip(chords, values, strict=True)
    ]
    best = np.mean([high - low for high, low in ends])
    coarse, fine = (
        bp.planes(images, rotate, samples=samples, tolerance=tolerance).gap.mean()
        for samples, tolerance in [(2, 1e-2), (500, 1e-6)]
    )
    assert best <= fine < best * 1.002 < coarse


@pytest.mark.parametrize("method", METHODS)
def test_no_tensor_is_made_on_the_default_device(method):
    steps = bp.Spec(torch.rand(1, 1, 8, 8), None, [bp.Rotate(0, 90), bp.Light()]).pipeline(CPU)
    index = torch.tensor([0])
    expected, _ = enclosure(steps, method, torch.float32, index)
    with torch.device("meta"):
        found, _ = enclosure(steps, method, torch.float32, index)
    assert torch.equal(found.error, expected.error)
