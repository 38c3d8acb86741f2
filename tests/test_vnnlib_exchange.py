"""Problems on their way to and from other tools: the export, the solver command and VNN-COMP."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from test_vnnlib import UNIT, first, second
from torch import nn

import boundprop as bp
from boundprop.cli.vnnlib import CAPABILITIES, main

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
BAND = bp.lowpass(2)


def classifier():
    layers = nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3)
    net, images = nn.Sequential(*layers).eval(), torch.rand(2, 2, 4, 5)
    return net, images, net(images).argmax(1)


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    (entry,) = session.get_inputs()
    return session.run(None, {entry.name: np.float32(x).reshape(entry.shape)})[0].ravel()


def product(path, weight, shape, opset=17):
    """An ONNX file that flattens its input and multiplies it by a matrix."""
    nodes = [
        helper.make_node("Flatten", ["x"], ["f"]),
        helper.make_node("MatMul", ["f", "w"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, 1, s) for n, s in (("x", shape), ("y", [1, None])))
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(np.float32(weight), "w")]
    )
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_an_exported_fourier_problem_gets_the_same_verdict(tmp_path, version):
    """The threshold is just below the true minimum of one margin, and then just above it."""
    net, images, _ = classifier()

    def spec(threshold):
        rows = bp.Linear([[([1, -1, 0], -threshold)]])
        return bp.Spec(images[:1], None, bp.Fourier(BAND, 0.02, norm="box"), rows)

    least = bp.minima(net, spec(0)).margin.item()
    for ours, status in ((spec(least - 0.005), "verified"), (spec(least + 0.005), "falsified")):
        files = bp.export_vnnlib(net, ours, tmp_path / "p", version=version)
        assert files.exact and "box around" not in str(files)
        assert bp.verify(net, ours)[0].status == status
        assert bp.verify(files.network, bp.read_vnnlib(files.query))[0].status == status


@pytest.mark.parametrize(
    ("perturbations", "exact"),
    [
        (bp.Fourier(BAND, 0.1), False),
        (bp.Fourier(BAND, 0.1, norm="box", mode="multiply", channels="independent"), True),
        (bp.Cosine(BAND, 0.5), True),
        (bp.Filter(BAND, (0.5, 1.5), (-0.2, 0.2)), False),
        (bp.AmplitudeMix(torch.linspace(0, 1, 40).view(2, 4, 5), BAND), True),
        (bp.Kernel(bp.sharpen()), True),
        (bp.Linf(0.1), True),
        (bp.L2(0.5), False),
        ([bp.Light((0.5, 2), (-0.1, 0.1)), bp.Cosine(BAND, 0.5), bp.Linf(0.1)], True),
        ([bp.Linf(0.1), bp.Cosine(BAND, 0.5)], True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_exported_network_is_the_encoder_and_then_the_model(tmp_path, perturbations, exact):
    net, images, labels = classifier()
    spec = bp.Spec(images, labels, perturbations)
    files = bp.export_vnnlib(net, spec, tmp_path / "p", index=1)
    onnx.checker.check_model(files.network, full_check=True)
    assert files.exact == exact == ("box around" not in files.query.read_text())
    pipeline, index = spec.pipeline(images.device), torch.tensor([1])
    region = pipeline.region[index]
    ends = bp.read_vnnlib(files.query).property.boxes.outer
    assert torch.equal(ends, torch.stack([region.lower, region.upper]))
    for seed in range(3):
        t = region.sample(torch.Generator().manual_seed(seed))
        expected = net(pipeline.apply(t, index).float())[0].detach()
        assert run(files.network, t.numpy()) == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("opset", [9, 17])
def test_an_onnx_model_and_any_linear_property_are_exported(tmp_path, opset):
    model = product(tmp_path / "model.onnx", torch.randn(20, 2), [1, 1, 4, 5], opset)
    rows = [[([1, 0], 0.3), ([0, -1], 0.1)], [([0.1, 2], -1)], [([-1, 1], 0)], [([0, 0], 1)]]
    spec = bp.Spec(torch.rand(1, 1, 4, 5), None, bp.Cosine(BAND, 0.5), bp.Linear(rows))
    files = bp.export_vnnlib(model, spec, tmp_path / "p", version="2.0")
    ours, back = bp.minima(model, spec), bp.minima(files.network, bp.read_vnnlib(files.query))
    assert torch.allclose(ours.clauses, back.clauses, atol=1e-5)
    with pytest.raises(bp.SpecError, match="the model itself"):
        bp.export_vnnlib(model, spec, tmp_path / "model")
    query = pytest.importorskip("vnnlib").parse_query_file(str(files.query))
    assert list(query.networks[0].inputs[0].shape) == [1, 4]


@pytest.mark.parametrize(
    "perturbations", [bp.Rotate(-1, 1), bp.GaussianBlur(0.5, 1), [bp.Linf(0.1), bp.Light((1, 2))]]
)
def test_export_refuses_an_encoder_that_is_not_linear(tmp_path, perturbations):
    net, images, labels = classifier()
    with pytest.raises(bp.SpecError, match="linear encoder"):
        bp.export_vnnlib(net, bp.Spec(images, labels, perturbations), tmp_path / "p")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A benchmark for y = 3 x, with x in [0.1, 0.7]."""
    folder = tmp_path / "vnncomp2021" / "my tiny"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    product("n.onnx", [[3]], [1, 1])
    for name, goal in (("sat", 2.099), ("unsat", 2.2)):
        body = f"(assert (>= X_0 0.1)) (assert (<= X_0 0.7)) (assert (>= Y_0 {goal}))"
        Path(f"{name}1").write_text(first(body))
        Path(f"{name}2").write_text(second(body.replace("_0", "[0,0]"), "1,1", "1,1"))
    return folder


def printed(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out.splitlines()


def check_witness(x, y):
    x, y = Fraction(x), Fraction(y)
    assert Fraction("0.1") <= x <= Fraction("0.7") and y >= Fraction("2.099")
    assert float(np.float32(x)) == x and run("n.onnx", float(x)).item() == y


def test_verify_prints_the_standards_words_and_an_assignment_that_replays(folder, capsys):
    network = "--network", "N=n.onnx"
    assert printed(capsys, "verify", "unsat2", *network, "--timeout", "10") == ["unsat"]
    assert printed(capsys, "verify", "unsat1", *network, "--timeout", "1e-9") == ["timed-out"]
    word, input, x, output, y = printed(capsys, "verify", "sat2", *network)
    assert (word, input, output) == ("sat", "X float32 [1,1]", "Y float32 [1,1]")
    check_witness(x, y)
    assert printed(capsys, "verify", "sat2", *network, "--serialise-assignments", "out") == ["sat"]
    check_witness(*(numpy_helper.to_array(onnx.load_tensor(f"out/{n}.pb")).item() for n in "XY"))
    Path("empty").write_text(first("(assert (<= 1 X_0 0))"))
    assert printed(capsys, "verify", "empty", *network) == ["unsat"]
    Path("pinned").write_text(first("(assert (= X_0 0.1))"))
    assert printed(capsys, "verify", "pinned", *network)[:3] == ["sat", "X real [1]", "0.1"]


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        (["M=n.onnx"], "'N', not 'M'"),
        (["n.onnx"], "NAME=FILE"),
        (["N=n.onnx", "M=n.onnx"], "give one"),
        (["N=absent.onnx"], "absent.onnx"),
    ],
)
def test_errors_go_to_stderr_with_no_verdict(folder, capsys, networks, message):
    assert main(["verify", "sat2", *(f"--network={pair}" for pair in networks)]) == 2
    out, error = capsys.readouterr()
    assert not out and message in error


def test_name_version_and_capabilities(capsys):
    for flag, answer in (("--name", "boundprop"), ("--version", bp.__version__)):
        with pytest.raises(SystemExit, match="0"):
            main([flag])
        assert capsys.readouterr().out == f"{answer}\n"
    answers = {flag: printed(capsys, "supports", flag) for flag in CAPABILITIES}
    assert all(answers.values()) and answers["--vnnlib-versions"] == ["1.0", "2.0"]
    assert "Relu" in answers["--onnx-operators"] and "Where" not in answers["--onnx-operators"]


def test_the_competitions_result_file(folder):
    def results(query, code=0):
        assert main(["compete", "n.onnx", query, "out"]) == code
        return Path("out").read_text()

    assert results("unsat1") == "unsat\n"
    check_witness(
        *re.fullmatch(r"sat\n\(\(X_0 (.+)\)\n \(Y_0 (.+)\)\)\n", results("sat1")).groups()
    )
    check_witness(*results("sat2").splitlines()[2::2])
    Path("bad").write_text(first(UNIT + "("))
    assert results("bad", 2) == "error\n"


@pytest.mark.skipif(os.name != "posix", reason="the competition's scripts are for bash")
def test_the_competitions_scripts(folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def script(name, *arguments):
        command = [BENCHMARKS / "vnncomp_scripts" / f"{name}.sh", *arguments]
        return subprocess.run(command, env=os.environ | {"PATH": path}, check=False).returncode

    assert script("run_instance", "v1", "tiny", folder / "n.onnx", "unsat1", "my out", "300") == 0
    assert Path("my out").read_text() == "unsat\n"
    for name in ("install_tool", "prepare_instance", "run_instance"):
        assert script(name, "v2") == 2


def test_the_benchmark_compares_with_the_expected_verdicts(folder, capsys):
    found = importlib.util.spec_from_file_location("vnncomp", BENCHMARKS / "vnncomp.py")
    benchmark = importlib.util.module_from_spec(found)
    found.loader.exec_module(benchmark)
    Path("instances.csv").write_text("n.onnx,sat1,9\nn.onnx,unsat1,9\nn.onnx,unsat2,9\n")
    Path("expected.csv").write_text(
        "network,property,verdict\nn.onnx,sat1,sat\nn.onnx,unsat1,unsat\nn.onnx,unsat2,sat\n"
    )
    data = ["--data", str(folder.parents[1]), "--output", "out.json"]
    assert benchmark.main([*data, "--limit", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[2:9] == list("2110000")
    assert benchmark.main([*data, "--only-sat"]) == 1
    done = json.loads(Path("out.json").read_text())["instances"]
    assert [(row["property"], row["verdict"]) for row in done] == [
        ("sat1", "sat"),
        ("unsat2", "unsat"),
    ]
