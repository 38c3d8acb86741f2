"""The loop: what it achieves, its seeds, its checkpoints and its exports."""

import copy
import os
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import boundprop as bp
from boundprop.training import Augmented, Certified, Loss, Schedule, Standard, export, fit

NOISE = bp.Linf(0.1)


@pytest.fixture
def data():
    """The class shows faintly in every pixel, which noise can undo, and strongly in one."""
    labels = torch.arange(256) % 2
    sign = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.04 * sign + 0.02 * torch.randn(256, 1, 8, 8)
    images[:, :, :1, :1] = 0.5 + 0.3 * sign
    return images, labels


def network(*extra):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), *extra, nn.ReLU(), nn.Linear(16, 2))


@pytest.fixture
def model():
    return network(nn.BatchNorm1d(16), nn.Dropout(0.1))


@pytest.mark.parametrize("norm", [False, True])
def test_certified_training_raises_verified_accuracy(data, norm):
    (images, labels), verified = data, {}
    start = network(*[nn.BatchNorm1d(16)] * norm)
    held_out = bp.Spec(images[192:], labels[192:], NOISE)
    for name, loss in ("standard", Standard()), ("certified", Certified(NOISE, warm_up=0.5)):
        model = copy.deepcopy(start)
        fit(model, images[:192], labels[:192], loss, epochs=15, batch_size=32, learning_rate=0.02)
        assert (model(images[192:]).argmax(1) == labels[192:]).all()
        verified[name] = (bp.bounds(model, held_out).margin > 0).float().mean()
        attacked = bp.attack(model, held_out).counts()["falsified"] / len(held_out)
        assert verified[name] + attacked <= 1
    assert verified["standard"] <= 0.5
    assert verified["certified"] >= 0.95


def trained(model, data, loss=None, **options):
    model, loss = copy.deepcopy(model), loss or Augmented(NOISE, then=Certified(NOISE))
    history = fit(model, *data, loss, **{"epochs": 3, "batch_size": 127} | options)
    return model.state_dict(), [(epoch.number, epoch.loss, epoch.radius) for epoch in history]


def test_the_seed_decides_the_result_and_the_callers_generator_is_kept(model, data):
    state = torch.get_rng_state()
    first = trained(model, data)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    torch.testing.assert_close(trained(model, data), first, rtol=0, atol=0)
    assert trained(model, data, seed=1)[1] != first[1]


def test_bytes_train_as_their_floats_do(model, data):
    pixels = (data[0] * 255).byte()
    as_bytes = trained(model, (pixels.numpy(), data[1].tolist()), Standard())
    torch.testing.assert_close(as_bytes, trained(model, (pixels / 255, data[1]), Standard()))


def test_a_run_that_failed_while_saving_resumes_exactly(model, data, tmp_path, monkeypatch):
    path, saves = tmp_path / "run.checkpoint", iter([True, False])

    def fsync(_):
        if not next(saves):
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        trained(model, data, checkpoint=path)
    assert list(tmp_path.iterdir()) == [path]
    expected, other = trained(model, data), network(nn.BatchNorm1d(16), nn.Dropout(0.1))
    for _ in ("resumed", "already finished"):
        torch.testing.assert_close(trained(other, data, checkpoint=path), expected, rtol=0, atol=0)


def test_a_checkpoint_of_another_run_is_refused_and_kept(model, data, tmp_path):
    path = tmp_path / "run.checkpoint"
    trained(model, data, Augmented(NOISE), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(bp.SpecError, match="differs in data, loss, seed"):
        trained(model, (data[0], 1 - data[1]), Augmented(bp.Linf(0.2)), checkpoint=path, seed=1)
    assert path.read_bytes() == before


def test_other_files_are_not_taken_for_checkpoints(model, data, tmp_path):
    torch.save(model, tmp_path / "pickled.pt")
    export(model, tmp_path / "weights.safetensors")
    trained(model, data, Standard(), checkpoint=tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-9])
    for path in tmp_path.iterdir():
        with pytest.raises(bp.FormatError, match="not a checkpoint"):
            trained(model, data, checkpoint=path)


def test_exports_are_the_model_in_eval_mode(model, data, tmp_path):
    model(data[0])
    export(model, tmp_path / "net.onnx", (1, 8, 8))
    export(model, tmp_path / "net.safetensors")
    assert model.training
    torch.testing.assert_close(load_file(tmp_path / "net.safetensors"), dict(model.state_dict()))
    torch.testing.assert_close(bp.load(tmp_path / "net.onnx")(data[0]), model.eval()(data[0]))
    with pytest.raises(bp.SpecError, match=r"\.onnx or \.safetensors"):
        export(model, tmp_path / "net.pt")


def test_progress_has_a_line_for_each_epoch_and_is_off_by_default(model, data, capsys):
    trained(model, data, Standard())
    assert capsys.readouterr() == ("", "")
    _, history = trained(model, data, Standard(), progress=True, schedule=Schedule(0.3, 0.8))
    assert [line[:9] for line in capsys.readouterr().err.splitlines()] == [
        f"epoch {k}/3" for k in (1, 2, 3)
    ]
    assert history[0][2] == 0 < history[1][2] < history[2][2] == 1


def test_divergence_stops_before_it_reaches_the_weights(data):
    @dataclass(frozen=True)
    class Overflowing(Loss):
        def of(self, batch):
            return Standard().of(batch) * torch.inf

    model = network()
    with pytest.raises(bp.ModelError, match="diverged"):
        fit(model, *data, Overflowing(), epochs=1)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x, y: (x, y[1:]), {}, "255 labels"),
        (lambda x, y: (x, y + 1), {}, "label 2 is out of range"),
        (lambda x, y: (x / 0 * 0, y), {}, "finite"),
        (lambda x, y: (x * 255, y), {}, "divide them by 255"),
        (lambda x, y: (x[..., 1:], y), {}, r"shape \(1, 8, 7\)"),
        (lambda x, y: (x, y), {"epochs": 0}, "epochs"),
        (lambda x, y: (x, y), {"learning_rate": -1}, "-1"),
        (lambda x, y: (x, y), {"schedule": 0.5}, "0.5"),
        (lambda x, y: (x, y), {"checkpoint": f"{__file__}/run"}, "cannot be written"),
    ],
)
def test_mistakes_are_named(model, data, change, options, message):
    with pytest.raises(bp.BoundpropError, match=message):
        trained(model, change(*data), **options)
