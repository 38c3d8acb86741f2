"""The benchmarks' runner, on a made-up data folder."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

RUN = Path(__file__).parents[1] / "benchmarks" / "run.py"
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
net (float[N, 1, 28, 28] x) => (float[N, 10] y) {
    flat = Flatten(x)
    y = Gemm<transB = 1>(flat, w, b)
}
"""


@pytest.fixture
def data(tmp_path):
    """Black images of class 0, and a network that always prefers that class."""
    model = onnx.parser.parse_model(GRAPH)
    for name, values in (("w", np.full((10, 784), 0.01)), ("b", np.eye(10)[0])):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f4"), name))
    for folder in ("networks", "images"):
        (tmp_path / folder).mkdir()
    onnx.save(model, tmp_path / "networks/mnist_conv_small.onnx")
    images, labels = np.zeros((5003, 1, 28, 28), np.uint8), np.zeros(5003, np.int64)
    np.savez(tmp_path / "images/mnist_test.npz", images=images, labels=labels)
    return tmp_path


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_the_sweep_compares_routes_and_shows_failures(data):
    where = "network=mnist_conv_small,cifar_deep perturbation=Linf domain=crown images=1000"
    options = ["--data", data, "--budget", "60", "--output", data / "out.json"]
    command = [sys.executable, RUN, "sweep", *options, "--where", *where.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr

    rows = json.loads((data / "out.json").read_text())["tables"]["sweep"]
    present, missing = rows[:4], rows[4:]
    assert [(row.get("done"), row.get("verified")) for row in present] == [(3, 3)] * 4, done.stderr
    assert [row["verdicts that differ"] for row in present[1:]] == [0, 0, 0]
    assert ["cifar_deep.onnx" in row["failure"] for row in missing] == [True] * 4
    assert done.stdout.index("cifar_deep") < done.stdout.index("mnist_conv_small")
