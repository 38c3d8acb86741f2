"""Frequency specifications mean what their formulas say."""

import dataclasses
import math
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
import scipy.fft
import torch

import boundprop as bp
from boundprop.regions import Hyperbox
from boundprop.specs.frequency import modules
from boundprop.specs.frequency.phases import exact_phases
from boundprop.specs.frequency.waves import cos_turns, sin_turns

SIZES = [(5, 7), (8, 8), (9, 12)]
FULL = bp.highpass(0)


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


def bound(perturbation, images):
    return bp.Spec(images, None, perturbation, clip=None).pipeline(torch.device("cpu"))


def member(perturbation, images):
    """The last image under a member near the boundary, and the member in the user's terms."""
    pipeline = bound(perturbation, images)
    parameters = pipeline.region.project(1.5 * pipeline.region.sample(torch.Generator()))
    moved = pipeline.apply(parameters, torch.arange(len(images)))
    described = pipeline.describe(parameters[-1], len(images) - 1)
    return moved[-1].numpy(), {name: np.asarray(value) for name, value in described.items()}


def on_grid(frequencies, values, size, fill=0):
    grid = np.full((*values.shape[:-1], *size), fill, values.dtype)
    grid[..., frequencies[:, 0], frequencies[:, 1]] = values
    return grid


def field(described, size, r=1):
    grid = on_grid(described["frequencies"], described["coefficients"], (r * size[0], r * size[1]))
    return np.fft.ifft2(grid, norm="forward").real[..., : size[0], : size[1]]


def lowered(perturbation, size):
    """The region, and the pixels x P matrix."""
    pipeline = bound(perturbation, np.zeros((1, 1, *size)))
    identity = torch.eye(pipeline.region.sizes[0], dtype=torch.float64)
    matrix = pipeline.apply(identity, torch.zeros(len(identity), dtype=torch.long)).flatten(1).T
    return pipeline.region.parts[0], matrix


def max_norm(perturbation, size):
    region, matrix = lowered(perturbation, size)
    return -region.minima(matrix[None]).sum(-1).min().item()


def two_norm(perturbation, size):
    region, matrix = lowered(perturbation, size)
    return torch.linalg.matrix_norm(matrix * region.upper, 2).item()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("norm", ["amplitude", "box", "l2"])
@pytest.mark.parametrize(("channels", "r"), [("shared", 1), ("independent", 1), ("shared", 2)])
def test_fourier_is_the_inverse_transform_of_coefficients_in_the_set(size, norm, channels, r):
    images, grid = uniform(2, 3, *size), (r * size[0], r * size[1])
    eps = uniform(2, 3 if channels == "independent" else 1, *grid, seed=1)
    for band in (bp.lowpass(1), bp.bandpass(1, 3), FULL, uniform(*grid, seed=2) < 0.6):
        fourier = bp.Fourier(band, eps, norm=norm, channels=channels, resolution=r)
        moved, described = member(fourier, images)
        assert np.allclose(moved, images[-1] + field(described, size, r), atol=1e-12, rtol=0)
        rows, columns = described["frequencies"].T
        c, radius = (
            described["coefficients"],
            eps[-1][:, rows + grid[0] // 2, columns + grid[1] // 2],
        )
        sizes = {"amplitude": abs(c), "box": np.maximum(abs(c.real), abs(c.imag))}
        assert np.linalg.norm(c / radius) <= 1 if norm == "l2" else (sizes[norm] <= radius).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("band", [bp.lowpass(3), FULL])
@pytest.mark.parametrize("channels", ["shared", "independent"])
def test_cosine_is_the_orthonormal_inverse_dct(size, band, channels):
    images = uniform(2, 3, *size)
    moved, described = member(bp.Cosine(band, 0.1, mode="multiply", channels=channels), images)
    grid = on_grid(described["frequencies"], described["coefficients"], size)
    delta = scipy.fft.idctn(grid, norm="ortho", axes=(-2, -1))
    assert np.allclose(moved, images[-1] * (1 + delta), atol=1e-14, rtol=0)


@pytest.mark.parametrize("norm", ["amplitude", "box", "l2"])
def test_merging_partners_keeps_the_support_function_that_cvxpy_finds(norm):
    size, mask = (4, 6), uniform(4, 6) < 0.7
    (i, j), (m, n) = mask.nonzero(), np.indices(size).reshape(2, -1, 1)
    waves, eps = np.exp(2j * np.pi * ((i - 2) * m / 4 + (j - 3) * n / 6)), uniform(len(i))
    c, pixels = cp.Variable(len(i), complex=True), uniform(24, seed=3) - 0.5
    constraints = {
        "amplitude": [cp.abs(c) <= eps],
        "box": [cp.abs(cp.real(c)) <= eps, cp.abs(cp.imag(c)) <= eps],
        "l2": [cp.norm(c / eps) <= 1],
    }
    expected = cp.Problem(cp.Minimize(cp.real(pixels @ waves @ c)), constraints[norm]).solve()
    region, matrix = lowered(bp.Fourier(mask, eps, norm=norm), size)
    found = region.minima((torch.from_numpy(pixels) @ matrix)[None, None]).sum(-1)
    assert found.item() == pytest.approx(expected, rel=1e-6)


def test_bands_have_one_real_parameter_for_each_frequency():
    counts = {bp.lowpass(1): 1, bp.lowpass(3): 25, bp.bandpass(1, 3): 24, bp.highpass(2): 71}
    for band, d in {**counts, bp.lowpass(99): 80}.items():
        for norm in ("amplitude", "box", "l2"):
            assert lowered(bp.Fourier(band, 1, norm=norm), (8, 10))[0].size == d
    assert lowered(bp.Cosine(bp.lowpass(3), 1), (8, 10))[0].size == 9
    assert isinstance(lowered(bp.Fourier(bp.lowpass(1), 1), (8, 10))[0], Hyperbox)


def test_the_low_cosine_band_holds_no_high_frequency():
    _, matrix = lowered(bp.Cosine(bp.lowpass(2), 1), (8, 8))
    spectra = scipy.fft.dctn(matrix.T.reshape(-1, 8, 8).numpy(), norm="ortho", axes=(1, 2))
    assert np.argwhere(abs(spectra).sum(0) > 1e-9).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_weights_are_relatively_accurate_and_their_zeros_exact():
    turns = torch.arange(-8, 9)
    assert not cos_turns(2 * turns + 1, 4).any() and not sin_turns(turns, 2).any()
    near_zero = cos_turns(torch.tensor(10**15 + 10**9 + 1), 4 * 10**9).item()
    assert near_zero == pytest.approx(-math.pi / 2e9, rel=1e-15, abs=0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("band", [bp.lowpass(2), bp.highpass(1), "lone"])
@pytest.mark.parametrize("r", [1, 2])
def test_pixel_eps_is_attained_and_not_exceeded(size, band, r):
    if band == "lone":
        band = np.zeros((r * size[0], r * size[1]), bool)
        band[-1, -2:] = True
    kinds = [bp.Fourier(band, pixel_eps=0.1, resolution=r)]
    for kind in kinds if r > 1 else [*kinds, bp.Cosine(band, pixel_eps=0.1)]:
        for norm, reach in (("amplitude", max_norm), ("box", max_norm), ("l2", two_norm)):
            changed = dataclasses.replace(kind, norm=norm)
            assert 0.1 <= reach(changed, size) <= 0.1 + 1e-12


@pytest.mark.parametrize(("radius", "gap"), [(9, 1e-11), (17, 1e-4), (99, 1e-11)])
def test_pixel_eps_of_a_wide_cropped_ball_is_bracketed(radius, gap):
    fourier = bp.Fourier(bp.lowpass(radius), pixel_eps=1, norm="l2", resolution=3)
    region, matrix = lowered(fourier, (13, 12))
    inner, outer = (torch.linalg.matrix_norm(matrix * a, 2) for a in (region.inner, region.upper))
    assert 1 - gap < inner <= 1 <= outer < 1 + gap


def test_counterexamples_stay_within_pixel_eps():
    region, _ = lowered(bp.Fourier(bp.lowpass(2), pixel_eps=0.1), (8, 8))
    corner = region.project(torch.tensor([[1.0] * 5 + [0.0] * 4], dtype=torch.float64))
    assert 0.1 - 1e-12 < sum(map(Fraction, corner[0].tolist())) <= Fraction(0.1)


def test_theorem_1_holds_for_discs_but_not_for_boxes_or_a_square_root():
    band, d, size = bp.lowpass(8), 225, (32, 32)
    assert max_norm(bp.Fourier(band, 1 / d), size) == pytest.approx(1)
    assert 1.25 < max_norm(bp.Fourier(band, 1 / d, norm="box"), size) < 2**0.5
    assert max_norm(bp.Fourier(band, d**-0.5, norm="box"), size) > 19


def test_theorems_2_and_3_are_inclusions_and_theorem_2_needs_resolution_1():
    fourier, cosine = bp.Fourier(bp.lowpass(2), 1 / 8, norm="l2"), bp.Cosine(FULL, 1, norm="l2")
    for kind, rank in ((fourier, 9), (dataclasses.replace(cosine, band=bp.lowpass(2)), 4)):
        assert two_norm(kind, (8, 8)) == pytest.approx(1)
        assert torch.linalg.matrix_rank(lowered(kind, (8, 8))[1]) == rank
    for kind in (dataclasses.replace(fourier, band=FULL), cosine):
        region, matrix = lowered(kind, (8, 8))
        assert torch.linalg.svdvals(matrix * region.upper).tolist() == pytest.approx([1] * 64)
    assert two_norm(dataclasses.replace(fourier, resolution=2), (8, 8)) > 1.5


def test_discs_bound_no_worse_than_boxes():
    (discs, matrix), (boxes, _) = (
        lowered(bp.Fourier(bp.lowpass(3), 0.1, norm=norm), (8, 9)) for norm in ("amplitude", "box")
    )
    gain = boxes.minima(matrix[None]).sum(-1) / discs.minima(matrix[None]).sum(-1)
    assert gain.min() >= 1 - 1e-12 and 1.2 < gain.max() <= 2**0.5


def in_sector(values, amplitude, phase):
    turned = (np.angle(values) - phase[0] + 1e-7) % math.tau
    within = (abs(values) >= amplitude[0] - 1e-12) & (abs(values) <= amplitude[1] + 1e-12)
    return (within & (turned <= phase[1] - phase[0] + 2e-7)).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("phase", [(0, 0), (-0.2, 0.5), (2.5, 4), (-2, -1), (-math.pi, math.pi)])
@pytest.mark.parametrize("channels", ["shared", "independent"])
def test_sectors_and_filters_give_each_partner_the_conjugate(size, phase, channels):
    images, half = uniform(2, 3, *size), np.zeros(size, bool)
    half[size[0] // 2 + 1, 1:] = True
    for band in (bp.lowpass(1), bp.lowpass(2), half):
        sectors = bp.Fourier(band, amplitude=(0.5, 2), phase=phase, channels=channels)
        moved, described = member(sectors, images)
        assert np.allclose(moved, images[-1] + field(described, size))
        leading = np.array([tuple(f) >= (0, 0) for f in described["frequencies"]])
        assert in_sector(described["coefficients"][..., leading], (0.5, 2), phase)
        assert in_sector(described["coefficients"][..., ~leading].conj(), (0.5, 2), phase)
        assert (~leading).sum() == len(leading) // 2
    for band in (bp.lowpass(2), half, FULL):
        moved, described = member(bp.Filter(band, (0.5, 2), phase, channels), images)
        factors = on_grid(described["frequencies"], described["factors"], size, fill=1)
        assert np.allclose(moved, np.fft.ifft2(np.fft.fft2(images[-1]) * factors).real)


def test_the_mildest_filter_changes_nothing():
    images, index = uniform(2, 3, 6, 5), torch.arange(2)
    for phase in ((0, 0), (-1, 1)):
        pipeline = bound(bp.Filter(FULL, (0.5, 2), phase, "independent"), images)
        assert np.allclose(pipeline.apply(pipeline.mildest(index), index), images)


def mixed(images, others, mask, alpha):
    first, second = np.fft.fft2(images), np.fft.fft2(others)
    phase = np.where(abs(first) < 1e-9, 1, np.exp(1j * np.angle(first)))
    spectrum = ((1 - alpha) * abs(first) + alpha * abs(second)) * phase
    return np.fft.ifft2(np.where(np.fft.ifftshift(mask), spectrum, first)).real


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("share", [0.3, 1])
def test_amplitude_mix_uses_each_images_own_partner_and_alpha_once(size, share):
    images, others, mask = (
        uniform(5, 2, *size),
        uniform(5, 2, *size, seed=1),
        uniform(*size) < share,
    )
    images[1], images[2], images[3] = 0.3, 0, images[3, :, :1]
    images[4] += images[4, :, :, ::-1]
    pipeline = bound(bp.AmplitudeMix(others, mask, (0, 0.5)), images)
    index = torch.arange(5).flip(0)
    moved = pipeline.apply(pipeline.region.upper, index).flip(0)
    assert np.allclose(moved, mixed(images, others, mask, 0.5), atol=1e-12, rtol=0)
    assert pipeline.steps[0].error.max() < 1e-10
    assert pipeline.describe(pipeline.region.upper[0], 0) == {"alpha": 0.5}


@pytest.mark.parametrize("speck", [2.0**-53, -(2.0**-54)])
def test_a_spectrum_below_rounding_keeps_its_true_phase(speck):
    """A constant plus a speck has the phases of the speck alone."""
    image, others, alone = np.full((1, 1, 6, 9), 0.5), uniform(1, 1, 6, 9), np.zeros((1, 1, 6, 9))
    image[..., 2, 4] += speck
    alone[..., 2, 4] = np.sign(speck)
    pipeline = bound(bp.AmplitudeMix(others, FULL), image)
    phases = np.fft.fft2(alone)
    phases[..., 0, 0] = 1
    moved = pipeline.apply(pipeline.region.upper, torch.arange(1))
    assert np.allclose(moved, np.fft.ifft2(abs(np.fft.fft2(others)) * phases).real)


def test_exact_phases_span_the_whole_range_of_floats():
    plane = np.array([[1.0, 0, 1, 1e-300]])
    assert exact_phases(plane, [(0, 1), (0, -1), (0, 2)]) == pytest.approx([1j, -1j, 1])


@pytest.mark.parametrize("size", SIZES)
def test_the_modules_equal_numpy_and_scipy(size):
    def stacked(spectrum):
        return torch.from_numpy(np.stack([spectrum.real, spectrum.imag], -3))

    for r in (1, 3):
        spectrum = np.fft.fft2(uniform(2, 3, r * size[0], r * size[1]) + 1j * uniform(r * size[1]))
        expected = np.fft.ifft2(spectrum, norm="forward").real[..., : size[0], : size[1]]
        assert np.allclose(modules.IDFT(*size, r)(stacked(spectrum)), expected)
    real = uniform(2, 3, *size)
    expected = scipy.fft.idctn(real, norm="ortho", axes=(2, 3))
    assert np.allclose(modules.IDCT(*size)(torch.from_numpy(real)), expected)

    mirror, arbitrary = modules.ConjugateMirror(*size), torch.from_numpy(uniform(2, *size))
    assert np.allclose(mirror(stacked(np.fft.fft2(real))), stacked(np.fft.fft2(real)))
    mirrored = mirror(arbitrary)
    assert np.allclose(np.fft.ifft2(torch.complex(*mirrored).numpy()).imag, 0)
    assert torch.equal(mirrored[:, 1, 1:3], arbitrary[:, 1, 1:3])


def test_the_modules_compose_into_what_is_verified():
    image = torch.from_numpy(uniform(3, 6, 5))
    encoder = modules.Encoder(image, bp.Fourier(bp.lowpass(2), 0.1))
    parameters = encoder.region.sample(torch.Generator())
    described = encoder.spec.pipeline(image.device).describe(parameters[0], 0)
    grid = on_grid(described["frequencies"], described["coefficients"].numpy(), (6, 5))
    spectrum = torch.from_numpy(np.stack([grid.real, grid.imag]))[None, None]
    light = torch.nn.Sequential(modules.IDFT(6, 5), modules.ChannelBroadcast(3))
    assert torch.allclose(modules.Clip()(image + light(spectrum)), encoder(parameters))
    segment = modules.SegmentInterpolator(image[None], 1 - image[None])
    assert torch.allclose(segment(torch.tensor([[0.5], [0]]).double())[0], image * 0 + 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bp.lowpass(0), "not 0"),
        (lambda: bp.lowpass(1.5), "not 1.5"),
        (lambda: bp.bandpass(3, 3), "not 3"),
        (lambda: bp.Fourier(bp.highpass(5), 0.1), r"empty: highpass\(5\)"),
        (lambda: bp.Fourier(np.zeros((8, 8), bool), 0.1), "empty"),
        (lambda: bp.Fourier(np.ones((8, 8), bool), 0.1, resolution=2), "16 x 16"),
        (lambda: bp.Fourier("lowpass", 0.1), "'lowpass'"),
        (lambda: bp.Fourier(2, 0.1), "not 2"),
        (lambda: bp.Fourier(FULL, -0.1), "-0.1"),
        (lambda: bp.Fourier(FULL, pixel_eps=math.nan), "nan"),
        (lambda: bp.Fourier(FULL, pixel_eps=[1, 2, 3]), "3 values"),
        (lambda: bp.Fourier(FULL, 0.1, 0.1), "eps and pixel_eps"),
        (lambda: bp.Cosine(FULL), "none"),
        (lambda: bp.Fourier(bp.lowpass(2), [0.1, 0.2]), "2 values for a band of 9"),
        (lambda: bp.Fourier(FULL, 0.1, norm="L2"), "'L2'"),
        (lambda: bp.Fourier(FULL, 0.1, mode="mul"), "'mul'"),
        (lambda: bp.Cosine(FULL, 0.1, channels="each"), "'each'"),
        (lambda: bp.Fourier(FULL, 0.1, resolution=0), "not 0"),
        (lambda: bp.Fourier(FULL, 0.1, resolution=10**6), "1000000"),
        (lambda: bp.Fourier(FULL, 0.1, phase=(0, 1)), "amplitude="),
        (lambda: bp.Fourier(FULL, amplitude=0.1), "pair"),
        (lambda: bp.Fourier(FULL, amplitude=(0, 1), norm="box"), "'box'"),
        (lambda: bp.Fourier(FULL, amplitude=(0, 1), phase=(3, -3)), "add 2 pi"),
        (lambda: bp.Filter(FULL, (-1, 1)), "gain must not be negative"),
        (lambda: bp.AmplitudeMix(uniform(3, 3, 8, 8), FULL), r"\(3, 3, 8, 8\)"),
        (lambda: bp.AmplitudeMix(uniform(2, 3, 8, 8) * 255, FULL), "0-255"),
        (lambda: bp.AmplitudeMix(uniform(2, 3, 8, 8), FULL, (0, 2)), r"\(0, 2\)"),
        (lambda: [bp.Linf(0), bp.AmplitudeMix(uniform(2, 3, 8, 8), FULL)], "first"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(bp.SpecError, match=message):
        bp.Spec(uniform(2, 3, 8, 8), [0, 1], make())


def test_flat_inputs_are_refused():
    with pytest.raises(bp.SpecError, match=r"\(2, 64\)"):
        bp.Spec(uniform(2, 64), [0, 1], bp.Fourier(FULL, 0.1))
