"""Odd but legitimate models and calls."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import nn

import boundprop as bp
from boundprop.attacks import batches
from boundprop.domains import Boxes, Graph, Request
from boundprop.domains.dual import Core
from boundprop.io.vnnlib.query import parse
from boundprop.rounding import Precision
from boundprop.specs.task import Task


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def classifier(classes=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(20, 8), nn.ReLU(), nn.Linear(8, classes)).eval()


def resizing(folder, mode, n, m):
    """An ONNX model that resizes one row of n pixels to m."""
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    graph = helper.make_graph(
        [helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **options)],
        "resize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 1, 1, n])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 1, 1, m])],
        [helper.make_tensor("sizes", TensorProto.INT64, [4], [1, 1, 1, m])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, folder / "resize.onnx")
    return bp.load(folder / "resize.onnx")


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_float32_guarantee_covers_a_tie_in_the_softmax(last):
    logits = torch.tensor([[2e-9, 0.0], [1e-3, 0.0]])
    assert last(logits)[0, 0] == last(logits)[0, 1]
    spec = bp.Spec(logits, [0, 0], bp.Linf(0))
    results = bp.verify(last, spec, attack=False, guarantee="float32")
    assert [result.status for result in results] == ["unknown", "verified"]


@pytest.mark.parametrize("ranking", [bp.TopK(2), bp.Target(2)])
def test_float32_guarantee_refuses_rankings_that_underflow_can_tie(ranking):
    spec = bp.Spec([[200.0, 1.0, 0.0]], [1], bp.Linf(0), ranking, clip=None)
    with pytest.raises(bp.SpecError, match="only the top class"):
        bp.verify(nn.Softmax(1), spec, attack=False, guarantee="float32")


def test_linear_resize_has_the_weights_of_the_runtime(tmp_path):
    net, basis = resizing(tmp_path, "linear", 3, 100), torch.eye(3).view(3, 1, 1, 3)
    assert torch.equal(net(basis), net.source(basis))


def test_float32_guarantee_refuses_a_cubic_resize(tmp_path):
    net = resizing(tmp_path, "cubic", 3, 100)
    spec = bp.Spec(torch.ones(1, 1, 1, 3), None, bp.Linf(0), bp.Within(1.0, 0.1))
    assert bp.verify(net, spec)[0].status == "verified"
    with pytest.raises(bp.SpecError, match="cubic Resize"):
        bp.verify(net, spec, guarantee="float32")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("target", [{"size": (9, 4)}, {"scale_factor": (0.6, 1.5)}])
def test_antialiased_resizes_import(mode, target):
    model = Lambda(lambda x: F.interpolate(x, mode=mode, antialias=True, **target))
    images = torch.rand(2, 2, 7, 6)
    assert torch.allclose(bp.load(model, (2, 7, 6))(images), model(images).flatten(1), atol=1e-5)


def test_a_product_whose_terms_cancel_is_no_activation():
    with pytest.raises(bp.UnsupportedError, match="both factors"):
        bp.load(Lambda(lambda x: (x + 16 - 16) * x.sigmoid()), (1,))


def test_a_specification_made_in_inference_mode_can_be_attacked():
    net, images = classifier(), torch.rand(1, 1, 4, 5)
    with torch.inference_mode():
        spec = bp.Spec(images, net(images).argmax(1), bp.Filter(bp.lowpass(2), (0.999, 1.001)))
        assert bp.attack(net, spec, bp.PGD(steps=1))[0].status == "unknown"


def test_chunks_make_room_for_the_rows_of_many_classes():
    spec = bp.Spec(torch.rand(1, 1, 4, 5), [0], bp.Rotate(-1, 1))
    task = Task(bp.load(classifier(1000), (1, 4, 5)), spec, None)
    assert bp.Interval().chunk(Graph(task), Precision()) <= 8
    assert next(batches(task, 1000)).stop <= 8


def test_timeout_may_be_a_numpy_number():
    spec = bp.Spec([[0.1, 0.9]], [1], bp.Linf(0.1))
    assert bp.verify(nn.Identity(), spec, timeout=np.int64(5))[0].status == "verified"


def test_bounds_names_a_missing_specification():
    with pytest.raises(bp.SpecError, match="must be a Spec"):
        bp.bounds(nn.Identity(), torch.zeros(1, 2))


def test_optimised_slopes_ignore_the_default_device():
    net, spec = classifier(), bp.Spec(torch.rand(1, 1, 4, 5), [0], bp.Linf(0.3))
    expected = bp.bounds(net, spec, bp.Crown(steps=2)).lower
    with torch.device("meta"):
        assert torch.equal(bp.bounds(net, spec, bp.Crown(steps=2)).lower, expected)


def test_a_float64_core_has_the_neurons_of_one_that_overflowed():
    spec = bp.Spec(torch.rand(1, 1, 4, 5), [0], bp.Linf(1e30), clip=None)
    task = Task(bp.load(classifier(), (1, 4, 5)), spec, None)
    boxes = Boxes(torch.arange(1), task.pipeline.region.lower, task.pipeline.region.upper)
    single, double = (
        bp.Interval().bound(Graph(task), boxes, task.clauses, Request(Precision(d, d))).sweep
        for d in (torch.float32, torch.float64)
    )
    single.narrow(single.graph.activations[0], (torch.full((1, 8), torch.nan),) * 2)
    assert Core(double, 0).size == 8
    assert Core(double, 0, like=Core(single, 0)).size == 0


@pytest.mark.parametrize(
    ("numeral", "ulps"),
    [
        ("1.0000000596046448", 1),
        ("1.000000059604644775390625", 0),
        ("1.0000001788139343", 1),
        ("1.000000178813934326171875", 2),
    ],
)
@pytest.mark.parametrize("sign", ["", "-"])
def test_a_float32_numeral_near_a_tie_is_rounded_once(numeral, ulps, sign):
    spec = parse(
        "(vnnlib-version <2.0>)"
        "(declare-network N (declare-input X float32 [1]) (declare-output Y float32 [1]))"
        f"(assert (== X[0] {sign}{numeral})) (assert (>= Y[0] 0.0))"
    )
    assert spec.images.abs().item() == 1 + ulps * 2.0**-23


def test_an_assertion_after_the_question_is_refused(tmp_path):
    (tmp_path / "two.vnnlib").write_text(
        "(declare-const X_0 Real) (declare-const Y_0 Real) (assert (<= 0 X_0 1))\n"
        "(check-sat)\n(assert (<= Y_0 0))"
    )
    with pytest.raises(bp.FormatError, match="line 3: an assertion follows"):
        bp.read_vnnlib(tmp_path / "two.vnnlib")
