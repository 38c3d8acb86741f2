"""Discs, sectors and balls, against a convex solver and against dense samples."""

import math
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
import torch

import boundprop as bp
from boundprop.regions import Cell, Discs, Hyperbox, L1Ball, L2Ball, Sectors

RADII = torch.tensor([[0.5, 2.0, 0.0, 1.0, 0.1]], dtype=torch.float64)
ARCS = [(-0.3, 0.4), (3.0, 3.5), (-4.0, -2.0), (1.0, 5.5), (-math.pi, math.pi), (0, 9), (20, 21)]


def row(*values):
    return torch.tensor([values], dtype=torch.float64)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def sector(amplitude, phase):
    return Sectors(Hyperbox(row(), row()), tuple(map(row, amplitude)), tuple(map(row, phase)))


def discs():
    return Discs(Hyperbox(row(-1), row(2)), row(0.5, 2))


def in_discs(t):
    return [t[0] >= -1, t[0] <= 2, cp.norm(t[[1, 3]]) <= 0.5, cp.norm(t[[2, 4]]) <= 2]


def in_ball(order):
    live = RADII[0].numpy() > 0
    return lambda t: [cp.norm(t[live] / RADII[0].numpy()[live], order) <= 1, t[~live] == 0]


def in_cut_ball(order):
    return lambda t: [*in_ball(order)(t), t >= CUT.lower[0].numpy(), t <= CUT.upper[0].numpy()]


def in_wedge(start, stop):
    def constraints(t):
        edges = [math.cos(a) * t[1] - math.sin(a) * t[0] for a in (start, stop)]
        return [cp.norm(t) <= 2, edges[0] >= 0, edges[1] <= 0]

    return constraints


CONVEX = {
    "discs": (discs(), in_discs),
    "l2": (L2Ball(RADII), in_ball(2)),
    "l1": (L1Ball(RADII), in_ball(1)),
    "wedge": (sector((0, 2), (-0.3, 0.9)), in_wedge(-0.3, 0.9)),
    "wedge across pi": (sector((0, 2), (2.0, 4.5)), in_wedge(2.0, 4.5)),
}
CUT = Hyperbox(row(-0.2, 0, -1, -0.3, -1), row(0.1, 0.7, 1, 0.5, 0.05))
CUT_BALLS = {
    f"cut l{ball.order}": (ball(RADII, cut=CUT), in_cut_ball(ball.order))
    for ball in (L1Ball, L2Ball)
}
PROJECTED = CONVEX | CUT_BALLS
REGIONS = {name: region for name, (region, _) in PROJECTED.items()}
REGIONS |= {f"sector {arc}": sector((0.5, 2), arc) for arc in ARCS}
each_region = pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)


def copies(region, count):
    return region[torch.zeros(count, dtype=torch.long)]


def members(region, count=2000):
    """Inside and on the boundary."""
    many = copies(region, count)
    return torch.cat([many.sample(torch.Generator()), many.project(2 * normal(count, region.size))])


@pytest.mark.parametrize(("region", "constraints"), CONVEX.values(), ids=CONVEX)
def test_support_function_agrees_with_cvxpy(region, constraints):
    rows, t, g = normal(1, 6, region.size), cp.Variable(region.size), cp.Parameter(region.size)
    problem = cp.Problem(cp.Minimize(g @ t), constraints(t))
    for g.value, found in zip(rows[0].numpy(), region.minima(rows).sum(-1)[0], strict=True):
        assert found == pytest.approx(problem.solve(), abs=1e-6)


@pytest.mark.parametrize(("region", "constraints"), PROJECTED.values(), ids=PROJECTED)
def test_projection_agrees_with_cvxpy(region, constraints):
    points = normal(6, region.size) * row(0.01, 0.3, 1, 1, 3, 10).T
    t, p = cp.Variable(region.size), cp.Parameter(region.size)
    problem = cp.Problem(cp.Minimize(cp.norm(t - p)), constraints(t))
    for p.value, found in zip(points.numpy(), copies(region, 6).project(points), strict=True):
        assert np.linalg.norm(found.numpy() - p.value) == pytest.approx(problem.solve(), abs=1e-6)
        assert found.numpy() == pytest.approx(t.value, abs=2e-3)


@pytest.mark.parametrize("arc", ARCS)
def test_a_sector_that_is_not_convex_agrees_with_a_dense_grid(arc):
    region, points = sector((0.5, 2), arc), 2 * normal(40, 2)
    amplitude, phase = torch.linspace(0.5, 2, 60).double(), torch.linspace(*arc, 900).double()
    grid = torch.view_as_real(torch.polar(amplitude[:, None], phase)).view(-1, 2)
    assert torch.allclose(
        region.minima(points[None]).sum(-1)[0], (points @ grid.T).amin(1), atol=1e-3
    )
    nearest = copies(region, 40).project(points)
    assert ((nearest - points).norm(dim=1) <= torch.cdist(points, grid).amin(1) + 1e-5).all()


@pytest.mark.parametrize("arc", ARCS)
def test_members_of_a_sector_lie_in_it(arc):
    points = torch.view_as_complex(members(sector((0.5, 2), arc)))
    assert points.abs().min() >= 0.5 and points.abs().max() <= 2
    assert ((points.angle() - arc[0]) % math.tau <= arc[1] - arc[0]).all()


@pytest.mark.parametrize("scale", [1e-200, 0.1, 1e200])
def test_projections_land_inside_in_exact_arithmetic(scale):
    radii, points = RADII * scale, normal(50, 5) * 5 * scale
    axes = [Fraction(a) for a in radii[0].tolist()]
    for ball in (L1Ball, L2Ball):
        for member in copies(ball(radii), 50).project(points).tolist():
            shares = (abs(Fraction(t)) / a for t, a in zip(member, axes, strict=True) if a)
            assert 0.5 < sum(share**ball.order for share in shares) <= 1 and member[2] == 0
    disc = copies(Discs(Hyperbox(row(), row()), row(scale)), 50)
    for x, y in disc.project(points[:, :2]).tolist():
        assert Fraction(x) ** 2 + Fraction(y) ** 2 <= Fraction(scale) ** 2


@each_region
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_cell_bounds_its_members_and_is_never_missed(region, dtype):
    points, size = members(region, 300), region.size
    assert ((region.lower <= points) & (points <= region.upper)).all()
    widths = normal(2, len(points), size, seed=1).abs() * (normal(len(points), 1) > 0)
    lower, upper, many = points - widths[0], points + widths[1], copies(region, len(points))
    assert not many.misses(lower, upper).any()
    cell, rows = Cell.covering(many, lower, upper, dtype, dtype), normal(len(points), 8, size)
    rows = rows.to(dtype)
    values = (rows.double() @ (points - cell.centre)[..., None])[..., 0]
    assert (cell.minimize(rows) <= values).all()


@each_region
def test_small_boxes_outside_are_missed(region):
    share = normal(500, region.size).sigmoid()
    points, many = torch.lerp(region.lower, region.upper, share * 1.2 - 0.1), copies(region, 500)
    outside = (many.project(points) - points).norm(dim=1) > 1e-2
    assert outside.any() and many.misses(points - 1e-5, points + 1e-5)[outside].all()


@each_region
def test_zero_rows_have_finite_gradients_and_steps(region):
    rows = torch.zeros(1, 2, region.size, requires_grad=True)
    region.minima(rows).sum().backward()
    assert rows.grad.isfinite().all()
    assert not region.ascent(torch.zeros(1, region.size, dtype=torch.float64)).any()


@pytest.mark.parametrize("region", [L1Ball(RADII), L2Ball(RADII), discs()])
def test_ascent_gains_half_the_width_of_the_set(region):
    gradient = normal(1, region.size)
    width = -region.minima(torch.stack([gradient, -gradient], 1)).sum()
    assert (region.ascent(gradient) * gradient).sum() == pytest.approx(width / 2)


@pytest.mark.parametrize("ball", [L1Ball, L2Ball])
def test_rounding_costs_a_wide_ball_little(ball):
    region, rows = ball(torch.ones(1, 3072, dtype=torch.float64)), normal(1, 4, 3072).float()
    cell = Cell.covering(region, region.lower, region.upper, torch.float32, torch.float32)
    assert torch.allclose(cell.minimize(rows), region.minima(rows).sum(-1), rtol=1e-3)


@pytest.mark.parametrize("ball", [L1Ball, L2Ball])
def test_a_ball_of_radius_zero_is_a_point(ball):
    region = ball(torch.zeros(1, 4, dtype=torch.float64))
    assert not members(region, 1).any()


@pytest.mark.parametrize("arc", [*ARCS, (0.7, 0.7)])
def test_the_polar_box_is_sound_and_tight_also_across_pi(arc):
    points = np.outer([0.5, 2], np.exp(1j * np.linspace(*arc, 5000)))
    for (lo, hi), part in zip(bp.polar_box((0.5, 2), arc), (points.real, points.imag), strict=True):
        assert 0 <= part.min() - lo.item() < 1e-5 and 0 <= hi.item() - part.max() < 1e-5


@pytest.mark.parametrize(("noise", "order"), [(bp.L1, 1), (bp.L2, 2)])
def test_pixel_balls_take_a_radius_for_each_image(noise, order):
    images = torch.full((2, 3, 4, 5), 0.5)
    pipeline = bp.Spec(images, [0, 1], noise([0.1, 0.3])).pipeline(images.device)
    moved = pipeline.apply(pipeline.region.project(normal(2, 60)), torch.arange(2)) - images
    assert moved.flatten(1).norm(order, 1).tolist() == pytest.approx([0.1, 0.3])
    with pytest.raises(bp.SpecError, match="-1"):
        noise(-1)


def test_ascent_in_a_cut_l1_ball_reaches_the_best_corner():
    (region, constraints), gradient, t = CUT_BALLS["cut l1"], normal(1, 5), cp.Variable(5)
    best = cp.Problem(cp.Maximize(gradient[0].numpy() @ t), constraints(t)).solve()
    assert (region.ascent(gradient) * gradient).sum() == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("noise", [bp.L1, bp.L2])
def test_a_leading_ball_holds_exactly_the_clipped_images(noise):
    images, index = normal(20, 1, 3, 4).clamp(0, 1), torch.arange(20)
    cut, whole = (
        bp.Spec(images, None, noise(2), clip=clip).pipeline(images.device)
        for clip in ((0, 1), None)
    )
    clipped = whole.apply(whole.region.project(normal(20, 12, seed=1)), index).clamp(0, 1)
    members = cut.region.project((clipped - images).flatten(1))
    assert cut.clips == [None] and torch.allclose(cut.apply(members, index), clipped)
    extreme = cut.apply(cut.region.project(9 * normal(20, 12)), index)
    assert extreme.min() == 0 and extreme.max() == 1
