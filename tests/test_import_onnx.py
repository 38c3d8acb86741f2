"""Importing ONNX: both of torch's exporters, graphs as other tools write them, and bad files."""

import gzip

import numpy as np
import onnx
import pytest
import torch
from import_cases import SHAPE, Apply, assert_agrees, cases, conv, inputs_for, kinds
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import boundprop as bp
from boundprop.io.models import onnx_file

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = cases()


def side_by_side(modules):
    """One model that holds many, since an export is slow to start."""
    return Apply(lambda x, *parts: torch.cat([f(x).flatten(1) for f in parts], 1), *modules).eval()


def exported(module, path, shape=SHAPE, batch=2, **options):
    torch.onnx.export(module, (torch.rand(batch, *shape),), path, verbose=False, **options)
    return path


@pytest.mark.parametrize("opset", [11, 20])
def test_torchscript_exporter(opset, tmp_path):
    module = side_by_side(m for name, m in CASES.items() if name != "adaptive average")
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    path = exported(module, tmp_path / "m.onnx", dynamo=False, opset_version=opset, **free)
    assert_agrees(bp.load(path), module)


def test_dynamo_exporter_with_external_weights(tmp_path):
    module = side_by_side(CASES.values())
    path = exported(module, tmp_path / "m.onnx", batch=1, dynamo=True, external_data=True)
    assert (tmp_path / "m.onnx.data").stat().st_size
    assert_agrees(bp.load(path), module)


@pytest.mark.parametrize("batch", [1, 2])
def test_opset_8_with_weights_as_inputs_and_a_fixed_batch(batch, tmp_path):
    head = Apply(lambda x, f: f(x.view(len(x), -1)), nn.Linear(140, 3))
    module = nn.Sequential(CASES["batch norm"], CASES["prelu"], head).eval()
    options = {"dynamo": False, "opset_version": 8, "keep_initializers_as_inputs": True}
    assert_agrees(bp.load(exported(module, tmp_path / "m.onnx", batch=batch, **options)), module)


def test_channels_last_with_open_axes_and_a_softmax(tmp_path):
    logits = Apply(lambda x, f: f(x.permute(0, 3, 1, 2)).relu().mean((2, 3)), conv())
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 1: "h", 2: "w"}}}
    module = nn.Sequential(logits, nn.Softmax(1))
    path = exported(module, tmp_path / "m.onnx", (5, 7, 4), dynamo=False, **free)
    with pytest.raises(bp.ModelError, match="pass input_shape"):
        bp.load(path)
    with pytest.raises(bp.ModelError, match=r"not \(5, 7, 3\)"):
        bp.load(path, (5, 7, 3))
    network = bp.load(path, (6, 9, 4))
    assert (network.axes, network.softmax) == ((0, 1, 2), "softmax")
    assert kinds(network) == "Conv ReLU Conv Reshape"
    torch.testing.assert_close(network(inputs_for(network)), logits(inputs_for(network)))


def node(kind, inputs="x", output="y", **attributes):
    names = ["" if name == "-" else name for name in inputs.split()]
    return helper.make_node(kind, names, output.split(), name=output, **attributes)


def model(nodes, shape=("n", *SHAPE), opset=19, dtype=TensorProto.FLOAT, **weights):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", dtype, shape)],
        [helper.make_tensor_value_info("y", dtype, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def floats(*values):
    return np.array(values, "float32")


def saved(proto, folder):
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


WINDOW = {"kernel_shape": [2, 3], "strides": [2, 2]}
GRAPHS = {
    "weight on the left": model([node("MatMul", "w x")], (3,), w=normal(2, 3)),
    "column": model([node("MatMul", "w x")], (3, 1), w=normal(2, 3)),
    "gemm": model(
        [node("Gemm", "w x b", alpha=0.5, beta=-3.0, transA=1, transB=1)],
        (1, 3),
        w=normal(3, 2),
        b=normal(2, 1),
    ),
    "float64": model([node("Tanh")], dtype=TensorProto.DOUBLE),
    "float16": model([node("Relu")], dtype=TensorProto.FLOAT16),
    "newest opset": model([node("Gelu", approximate="tanh")], opset=24),
    **{
        f"{kind} {mode}": model([node(kind, inputs, auto_pad=mode, **WINDOW)], w=normal(4, 4, 2, 3))
        for kind, inputs in [
            ("Conv", "x w"),
            ("ConvTranspose", "x w"),
            ("MaxPool", "x"),
            ("AveragePool", "x"),
        ]
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "uneven max": model([node("MaxPool", pads=[0, 2, 1, 0], ceil_mode=1, **WINDOW)]),
    "uneven average": model(
        [node("AveragePool", pads=[0, 2, 1, 0], count_include_pad=1, **WINDOW)]
    ),
    "zero copies": model([node("Reshape", "x s")], s=[0, 0, -1]),
    "allowzero": model([node("Reshape", "x s", allowzero=1)], s=[-1, 140]),
    "shape chain": model(
        [
            node("Shape", "x", "s"),
            node("ConstantOfShape", "s", "c", value=numpy_helper.from_array(floats(2))),
            node("Sub", "c x"),
        ]
    ),
    "reverse": model([node("Slice", "x a b c d")], a=[-2, -99], b=[-99, -99], c=[3, 2], d=[-2, -1]),
    "gather": model([node("Gather", "x i", axis=-1)], i=[[0, -1], [2, 2]]),
    "split": model([node("Split", "x", "a b y", axis=3, num_outputs=3)]),
    "pad axes": model([node("Pad", "x p - a", mode="reflect")], p=[3, 1], a=[1]),
    "depth": model(
        [node("DepthToSpace", "x", "a", blocksize=2), node("SpaceToDepth", "a", blocksize=2)]
    ),
    "old clip": model([node("Clip", min=-0.5)], opset=8),
    "old upsample": model([node("Upsample", mode="linear", scales=[1.0, 1, 2, 3])], opset=8),
    "cubic": model(
        [node("Resize", "x - s", mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5)],
        s=floats(1, 1, 1.5, 0.6),
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_agrees_with_onnxruntime(name, tmp_path):
    network = bp.load(saved(GRAPHS[name], tmp_path))
    x = inputs_for(network).to(network.dtype)
    torch.testing.assert_close(
        network(x.double()), network.source(x).double(), rtol=1e-4, atol=1e-5
    )


def test_input_shape_says_that_a_leading_1_is_no_batch_axis(tmp_path):
    path = saved(model([node("Relu")], (1, 5, 7)), tmp_path)
    assert bp.load(path).input_shape == (5, 7)
    assert bp.load(path, (1, 5, 7)).source(torch.ones(2, 1, 5, 7)).shape == (2, 35)


def test_everything_unsupported_is_listed(tmp_path):
    nodes = [
        node("Exp", "x", "first"),
        node("Add", "first x", "second", broadcast=1),
        node("Relu", "second", "third", domain="vendor"),
        node("Einsum", "third", equation="...->..."),
    ]
    with pytest.raises(bp.UnsupportedError) as caught:
        bp.load(saved(model(nodes), tmp_path))
    for line in ("exp in first", "second: its attributes ['broadcast']", "in third", "Einsum in y"):
        assert line in str(caught.value)


HUGE = [2**20] * 2
BAD = {
    "past the limit": [
        model([node("ConstantOfShape", "s")], s=HUGE),
        model([node("Expand", "x s")], s=[*HUGE, 1, 1, 1]),
        model([node("Tile", "x s")], s=[1, 1, *HUGE]),
        model([node("Pad", "x s")], s=[0, 0, *HUGE] * 2),
        model([node("Range", "a b c")], a=0, b=2**40, c=1),
        model([node("Resize", "x - s")], s=floats(1, 1, *HUGE)),
        model([node("MaxPool", kernel_shape=HUGE, pads=HUGE * 2)]),
        model([node("Relu")], (1, *HUGE)),
    ],
    "before any node": [model([node("Relu", "y")]), model([])],
    "weight of nan": [model([node("Mul", "x w")], w=floats(np.nan))],
    "opset 6": [model([node("Relu")], opset=6)],
    "must be float": [model([node("Relu")], dtype=TensorProto.UINT8)],
    "training mode": [model([node("Dropout", "x p t")], p=np.float32(0.5), t=True)],
    "first output": [model([node("MaxPool", "x", "y where", **WINDOW)])],
    "y fails": [model([node("MatMul", "x w")], w=normal(2, 2)), model([node("Concat")])],
}


@pytest.mark.parametrize(
    ("message", "proto"), [(k, p) for k in BAD for p in BAD[k]], ids=lambda _: ""
)
def test_bad_graphs_are_refused(message, proto, tmp_path):
    with pytest.raises(bp.BoundpropError, match=message):
        bp.load(saved(proto, tmp_path))


def test_gzip_and_its_limit(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx.gz"
    path.write_bytes(gzip.compress(GRAPHS["column"].SerializeToString()))
    assert bp.load(path).outputs == 2
    monkeypatch.setattr(onnx_file, "MAX_BYTES", 50)
    with pytest.raises(bp.FormatError, match="limit of 50 bytes"):
        bp.load(path)


@pytest.mark.parametrize(("name", "pack"), [("m.onnx", bytes), ("m.onnx.gz", gzip.compress)])
def test_every_truncation_is_refused_in_one_line(name, pack, tmp_path):
    data = pack(GRAPHS["column"].SerializeToString())
    for length in range(len(data)):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(bp.FormatError, match=r"\A[^\n]*m\.onnx[^\n]*\Z"):
            bp.load(tmp_path / name)


@pytest.mark.parametrize("location", ["../outside", "link", "absent", "short"])
def test_external_weights_stay_in_the_models_folder(location, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside").write_bytes(bytes(24))
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "short").write_bytes(bytes(8))
    proto = model([node("MatMul", "w x")], (3,), w=normal(2, 3))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location, 0, 24)
    with pytest.raises(bp.FormatError, match=location):
        bp.load(saved(proto, folder))


@pytest.mark.parametrize("name", ["weights.pt", "weights.PTH"])
def test_a_checkpoint_is_never_opened(name):
    with pytest.raises(bp.ModelError, match=r"pass the module itself.*torch\.onnx\.export"):
        bp.load(name)
