"""`verify` end to end, on the demo's network."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.domains import Domain


@pytest.fixture(scope="module")
def demo():
    return bp.example(16)


def rotated(images, degrees):
    angle = torch.deg2rad(torch.as_tensor(degrees, dtype=torch.float32)).view(-1)
    cos, sin = angle.cos(), angle.sin()
    maps = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).view(-1, 2, 3)
    images = images.expand(len(angle), -1, -1, -1)
    grid = nn.functional.affine_grid(maps, images.shape, align_corners=True)
    return nn.functional.grid_sample(images, grid, align_corners=True)


def margins(net, images, label):
    outputs = net(images)
    return outputs[:, label] - outputs.index_fill(1, label, -torch.inf).amax(1)


def test_every_rotation_is_decided_as_a_dense_scan_finds(demo):
    net, images, labels = demo
    results = bp.verify(net, bp.Spec(images, labels, bp.Rotate(-25, 25)))
    assert min(results.counts()[status] for status in ("verified", "falsified")) > 0
    for image, label, result in zip(images, labels, results, strict=True):
        least = margins(net, rotated(image, torch.linspace(-25, 25, 201)), label).min()
        assert result.margin <= least
        if result.status == "verified":
            assert result.margin > 0 and result.counterexample is None and result.ranges is None
        else:
            found = result.counterexample
            assert -25 <= found.parameters["angle"] <= 25 and found.output.argmax() != label
            expected = rotated(image, found.parameters["angle"])[0]
            torch.testing.assert_close(found.input, expected, atol=1e-4, rtol=0)


def test_a_survey_maps_the_whole_range(demo):
    net, images, labels = demo
    spec = bp.Spec(images[:3], labels[:3], bp.Rotate(-90, 90))
    for n, result in enumerate(bp.verify(net, spec, branch=bp.Branch(survey=32))):
        ranges = result.ranges
        assert result.status == "falsified" and ranges.names == ("angle",) and not len(ranges.open)
        parts = torch.cat([ranges.proved, ranges.broken])[:, 0]
        assert float((parts[:, 1] - parts[:, 0]).sum()) == pytest.approx(180)
        for low, high in ranges.proved[:, 0].tolist():
            turned = rotated(images[n], torch.linspace(low, high, 50))
            assert margins(net, turned, labels[n]).min() > -1e-3


def test_the_ranges_of_several_parameters_cover_the_box(demo):
    net, images, labels = demo
    spec = bp.Spec(images[:4], labels[:4], bp.Translate(x=(-5, 5), y=(-5, 3)))
    mapped = [result.ranges for result in bp.verify(net, spec) if result.status == "falsified"]
    assert mapped
    for ranges in mapped:
        boxes = torch.cat([ranges.proved, ranges.broken, ranges.open])
        assert len(ranges.broken) and float(boxes.diff().prod(1).sum()) == pytest.approx(80)


def test_branching_proves_what_one_bound_cannot(demo):
    net, images, labels = demo
    spec = bp.Spec(images[:3], labels[:3], bp.Rotate(-15, 15))
    once, split = (bp.verify(net, spec, branch=branch, attack=False) for branch in (False, True))
    assert once.counts()["verified"] < split.counts()["verified"]
    assert all("loose" in r.reason and r.boxes <= 4 for r in once if r.status == "unknown")


def test_without_the_attack_nothing_is_falsified(demo):
    net, images, labels = demo
    results = bp.verify(net, bp.Spec(images[:3], labels[:3], bp.Rotate(-90, 90)), attack=False)
    assert all(r.status == "unknown" and "attack on" in r.reason for r in results)


def test_a_misclassified_input_is_its_own_counterexample(demo):
    net, images, _ = demo
    wrong = net(images[:1]).argmin(1)
    for change in (bp.Linf(0.01), [bp.Scale(0.9, 1.3), bp.Light(contrast=(0.5, 1.1))]):
        results = bp.verify(net, bp.Spec(images[:1], wrong, change))
        assert results.counts() == {"verified": 0, "falsified": 0, "unknown": 0, "misclassified": 1}
        torch.testing.assert_close(results[0].counterexample.input, images[0])


def test_time_running_out_gives_unknown(demo):
    net, images, labels = demo
    (result,) = bp.verify(net, bp.Spec(images[:1], labels[:1], bp.Rotate(-5, 5)), timeout=1e-9)
    assert result.status == "unknown" and "time" in result.reason and result.margin < 0


def test_the_search_goes_on_when_memory_runs_out(demo, monkeypatch):
    net, images, labels = demo
    spec = bp.Spec(images[:2], labels[:2], bp.Rotate(-5, 5))
    expected, bound = [r.status for r in bp.verify(net, spec)], Domain.bound

    def cramped(self, graph, boxes, *rest):
        if len(boxes) > 1:
            raise torch.OutOfMemoryError
        return bound(self, graph, boxes, *rest)

    monkeypatch.setattr(Domain, "bound", cramped)
    assert [r.status for r in bp.verify(net, spec)] == expected


@pytest.mark.parametrize("attack", [True, False])
def test_a_margin_of_zero_is_no_proof(attack):
    model = nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.ones(2, 2), torch.zeros(2)
    (result,) = bp.verify(model, bp.Spec([[0.5, 0.25]], [0], bp.Linf(0)), attack=attack)
    assert result.status == ("falsified" if attack else "unknown")


@pytest.mark.parametrize(
    ("prop", "status"),
    [
        (bp.TopK(1), "falsified"),
        (bp.TopK(2), "verified"),
        (bp.Target(1), "falsified"),
        (bp.Target(2), "verified"),
        (bp.Within([0.5, 0.45, 0.1], 0.11), "verified"),
        (bp.Within([0.5, 0.45, 0.1], 0.09), "falsified"),
        (bp.Linear([[([1, 0, 0], -0.55), ([-1, 0, 0], 0.56)]]), "verified"),
        (bp.Linear([[([1, 0, 0], -0.55), ([-1, 0, 0], 0.54)]]), "falsified"),
    ],
)
def test_each_property(prop, status):
    spec = bp.Spec([[0.5, 0.45, 0.1]], [0], bp.Linf(0.1), prop)
    assert bp.verify(nn.ReLU(), spec)[0].status == status


def test_several_inputs_can_make_one_query():
    spec = bp.Spec(
        [[0.9, 0.1], [0.8, 0.2], [0.9, 0.1], [0.5, 0.4]],
        [0] * 4,
        bp.Linf(0.1),
        queries=[0, 0, 1, 1],
    )
    assert [r.status for r in bp.verify(nn.ReLU(), spec)] == ["verified", "falsified"]


def test_results_print_and_have_no_truth_value(demo):
    net, images, labels = demo
    results = bp.verify(net, bp.Spec(images, labels, bp.Linf(0)))
    assert str(results).splitlines()[-1].split()[:2] == ["all", "16"]
    for verdict in (results, results[0]):
        with pytest.raises(TypeError, match="status"):
            bool(verdict)


def test_the_callers_settings_are_restored(demo):
    net, images, labels = demo
    spec = bp.Spec(images[:2], labels[:2], bp.Linf(0.001))
    plain, state = bp.bounds(net, spec).lower, torch.get_rng_state()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert torch.equal(bp.bounds(net, spec).lower, plain)
            bp.verify(net, spec)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.enabled
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "change",
    [
        bp.Linf(0.03),
        [bp.Rotate(-20, 20), bp.Light(contrast=(0.9, 1.1))],
        [bp.Fourier(bp.lowpass(2), pixel_eps=0.2), bp.L2(0.01)],
    ],
)
def test_no_tensor_is_made_on_the_default_device(demo, change):
    net, images, labels = demo
    spec = bp.Spec(images[:2], labels[:2], change)
    with torch.device("meta"):
        assert sum(result.boxes for result in bp.verify(net, spec, timeout=0.5)) > 0


def test_the_import_is_silent_and_light():
    code = (
        "import sys, boundprop as bp; assert 'torch' not in sys.modules; bp.verify, bp.Rotate;"
        "assert not {'cvxpy', 'onnx', 'onnxruntime', 'matplotlib'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
