"""`boundprop train`, and the recipes and the manifest in models/."""

import importlib
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import boundprop as bp
from boundprop.cli import main

ROOT = Path(__file__).parents[1]
FACTORY = """
from torch import nn
def make():
    hidden = nn.Linear(36, 8), nn.BatchNorm1d(8), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, 2))
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command in a folder of dark images of class 0 and bright ones of class 1."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    labels = np.arange(64) % 2
    images = np.random.default_rng(0).integers(0, 60, (64, 1, 6, 6))
    np.savez("data.npz", images=np.uint8(images + 190 * labels[:, None, None, None]), labels=labels)
    Path("to_train.py").write_text(FACTORY)
    Path("noise.toml").write_text('[[perturbations]]\ntype = "Linf"\neps = "8/255"')
    Path("turn.toml").write_text('[[perturbations]]\ntype = "Rotate"\nlo = -5\nhi = 5')
    common = "train noise.toml --network to_train:make --images data.npz --output net.onnx"
    return lambda more: main(f"{common} --epochs 4 --batch-size 16 {more}".split())


def test_the_command_trains_a_network_that_verifies_and_resumes(train, capsys):
    options = (
        "--loss adversarial=0.5 --loss certified=0.5 --domain crown-ibp --warm-up 0.5 "
        "--augment turn.toml --initialise --learning-rate 0.05 --checkpoint run.checkpoint"
    )
    assert train(options) == 0
    assert capsys.readouterr().err.count("epoch") == 4
    results = bp.verify("net.onnx", bp.Spec(*bp.read_images("data.npz"), bp.Linf(8 / 255)))
    assert results.counts()["verified"] == 64

    first = Path("net.onnx").read_bytes()
    assert train(options) == 0
    assert capsys.readouterr().err == ""
    assert Path("net.onnx").read_bytes() == first


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--output net.pt", ".onnx or .safetensors"),
        ("--network data.npz", "cannot be trained"),
        ("--share 2", "share"),
        ("--schedule 11 140", "shares of 1"),
        ("--device abacus", "abacus"),
        ("--labels 7", "label 7"),
    ],
)
def test_mistakes_are_refused_before_any_training(train, option, message, capsys):
    assert train(option) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.fixture
def script(monkeypatch):
    """Imports a file of models/."""
    monkeypatch.syspath_prepend(ROOT / "models")
    return importlib.import_module


@pytest.mark.parametrize(
    ("name", "side", "relus"),
    [
        ("fashion_small", 28, 2452),
        ("mnist_deepg", 28, 9608),
        ("mnist_medium", 28, 4804),
        ("cifar_deep", 32, 6756),
        ("cnn7", 32, 57856),
    ],
)
def test_architectures_have_their_stated_sizes(script, name, side, relus):
    values, count = torch.rand(2, 1 if side == 28 else 3, side, side), 0
    for layer in getattr(script("architectures"), name)():
        values = layer(values)
        count += values[0].numel() * isinstance(layer, torch.nn.ReLU)
    assert (count, values.shape) == (relus, (2, 10))


def test_every_recipe_gives_a_gradient(script):
    for name, recipe in script("recipes").RECIPES.items():
        shape = (3, 32, 32) if name.startswith("cifar") else (1, 28, 28)
        model = recipe.architecture()
        recipe.loss(model, torch.rand(2, *shape), torch.arange(2), 0.5).backward()
        assert 0 < model[1].weight.grad.norm() < torch.inf, name


def test_a_recipe_is_trained_exported_and_measured(script, tmp_path, monkeypatch, capsys):
    data = ROOT / "boundprop/data/fashion_test.npz"
    common = ["fashion_scale", "--images", str(data), "--folder", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["train.py", *common])
    script("train").main()
    assert bp.load(tmp_path / "fashion_scale.onnx").input_shape == (1, 28, 28)

    monkeypatch.setattr(
        sys, "argv", ["measure.py", *common, "--limit=4", "--timeout=1", "--by", "bounds", "verify"]
    )
    script("measure").main()
    names, _, values = (
        line.split(" | ")[2:-2] for line in capsys.readouterr().out.splitlines()[1:]
    )
    row = dict(zip(names, map(float, values), strict=True))
    assert row["Verified"] + row["Falsified"] + row["Unknown"] == row["Clean"] > 0
    assert max(row["CROWN"], row["Verified"]) <= row["Attacked"] <= row["Clean"]


def test_the_manifest_lists_the_networks_that_exist():
    listed = tomllib.loads((ROOT / "models/manifest.toml").read_text())["networks"]
    files = [*ROOT.glob("boundprop/data/*.onnx"), *ROOT.glob("models/*.onnx")]
    assert {ROOT / network["file"] for network in listed} == set(files)
    assert all((ROOT / network["command"].split()[1]).exists() for network in listed)
