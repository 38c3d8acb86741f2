"""TOML specifications mean what the same words mean in Python."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import boundprop as bp
from boundprop.io import spec_file
from boundprop.io.digest import digest

READY = sorted((Path(__file__).parents[1] / "specs").rglob("*.toml"))
IMAGES, LABELS = torch.full((3, 3, 16, 16), 0.5), [0, 1, 2]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "spec.toml").write_bytes(text.encode())
        return bp.read_spec(tmp_path / "spec.toml", IMAGES, LABELS)

    return read


@pytest.mark.parametrize("path", READY, ids=lambda path: path.stem)
def test_every_ready_file_loads_and_grows(path, tmp_path):
    (tmp_path / "night").mkdir()
    Image.new("RGB", (16, 16), "navy").save(tmp_path / "night" / "one.png")
    found = spec_file.read(Path(shutil.copy(path, tmp_path)))
    assert found.description and len(bp.grown(found.on(IMAGES, LABELS), 2, [1])) == 1


def test_the_names_are_those_of_the_api(read):
    spec = read(
        """\ufeffdescription = "8/255 stays text"  # and so does 1/2\r
        clip = false
        [[perturbations]]
        type = "Fourier"
        band = "bandpass(1, 3)"
        eps = 8/255/9
        norm = "box"
        [[perturbations]]
        type = "Filter"
        band = "lowpass(2)"
        phase = ["-pi/4", 1 / 2]
        [[perturbations]]
        type = "Kernel"
        kernel = "motion_blur(3, angle=45)"
        [property]
        type = "TopK"
        k = 2
        """
    )
    expected = [
        bp.Fourier(bp.bandpass(1, 3), eps=8 / 255 / 9, norm="box"),
        bp.Filter(bp.lowpass(2), phase=(-math.pi / 4, 0.5)),
        bp.Kernel(bp.motion_blur(3, 45)),
    ]
    assert digest(spec.perturbations) == digest(expected) != digest(expected[::-1])
    assert spec.property == bp.TopK(2) and spec.clip is None


def test_a_list_of_radii_runs_along_the_channels(read):
    spec = read('[perturbations]\ntype = "Linf"\neps = [0, 0.25, 1/8]')
    upper = spec.pipeline(IMAGES.device).region.upper.view(IMAGES.shape)
    assert upper[:, :, 0, 0].tolist() == [[0.5, 0.75, 0.625]] * 3


@pytest.mark.parametrize("shape", [(2,), (4,), (5,), (3, 3), (5, 5, 5), (5, 2, 3)])
def test_the_channels_are_the_first_axis_of_any_input(tmp_path, shape):
    eps, images = torch.arange(shape[0]) / 16, torch.zeros(shape[0], *shape)
    (path := tmp_path / "spec.toml").write_text(TABLE + f'type = "Linf"\neps = {eps.tolist()}')
    upper = bp.read_spec(path, images, None).pipeline(images.device).region.upper
    assert (upper.view(images.shape).movedim(1, -1) == eps).all()
    with pytest.raises(bp.SpecError, match="values for 7 channels"):
        bp.read_spec(path, torch.zeros(shape[0], 7, shape[0]), None)


@pytest.mark.parametrize("formula", [[[1, 2]], [[([1], 0, 0)]], [1], 1, torch.ones(2, 2, 2)])
def test_a_linear_property_takes_only_pairs(formula):
    with pytest.raises(bp.SpecError, match="pairs"):
        bp.Linear(formula)


def test_each_image_meets_its_own_partner_in_any_chunk():
    others = torch.rand(3, 3, 16, 16)
    file = spec_file.SpecFile((bp.AmplitudeMix(others, bp.lowpass(2)),))
    assert torch.equal(file.on(IMAGES[:2], [0, 0], [2, 0]).perturbations[0].others, others[[2, 0]])
    with pytest.raises(bp.SpecError, match="image 3 has no partner"):
        file.on(IMAGES[:1], [0], [3])


TABLE = "[[perturbations]]\n"
MISTAKES = {
    TABLE + 'type = "rotate"': "did you mean 'Rotate'",
    TABLE + 'type = "Linf"\nepsilon = 1': "unknown key of Linf 'epsilon'",
    TABLE + 'type = "Rotate"\nlo = 1': "needs 'hi'",
    TABLE + 'type = "Rotate"\nlo = 2\nhi = 1': "empty range",
    TABLE + 'type = "Linf"\neps = nan': "nan",
    TABLE + 'type = "Linf"\neps = true': "True",
    TABLE + 'type = "Linf"\neps = 8/0': "cannot read '8/0'",
    TABLE + 'type = "Linf"\neps = "9**9**9"': "cannot read",
    TABLE + 'type = "Linf"\neps = "exit(1)"': "unknown function 'exit'",
    TABLE + 'type = "Linf"\neps = "lowpass(2)"': "must be a number",
    TABLE + 'type = "Linf"\neps = 0,1': "line 3",
    TABLE + 'type = "Linf"\neps = ' + "[" * 5000: "nested too deeply",
    TABLE + 'type = "Linf"\neps = 0\n[property]\ntype = "Linear"\nformula = [1]': "pairs",
    TABLE + "eps = 1": "needs a type",
    '[[perturbation]]\ntype = "Linf"': "did you mean 'perturbations'",
    "": "at least one",
    "#" * (spec_file.MOST_BYTES + 1): "limit",
}


@pytest.mark.parametrize("text", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_is_named(read, text):
    with pytest.raises(bp.BoundpropError, match=MISTAKES[text]) as caught:
        read(text)
    assert "spec.toml" in str(caught.value)
