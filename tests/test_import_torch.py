"""Importing modules: what must import, what must be refused, and what must stay untouched."""

import copy
import pickle
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from import_cases import (
    SHAPE,
    Apply,
    Normalise,
    assert_agrees,
    batch_norm,
    cases,
    conv,
    inputs_for,
    kinds,
    point_bounds,
    weights,
)
from torch import nn

import boundprop as bp
from boundprop.io.models import trace
from boundprop.layers import PiecewiseLinear

CASES = cases()


def classifier():
    layers = [Normalise(), conv(stride=2), batch_norm(), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3)]
    return nn.Sequential(*layers).eval()


def shifted(x, branch):
    x = x.clone()
    total = torch.zeros_like(x)
    total += x
    total.sub_(branch(x), alpha=2)
    return total


MORE = {
    "adaptive max": nn.AdaptiveMaxPool2d((3, None)),
    "divisor": nn.AvgPool2d(2, divisor_override=3),
    "in-place input": nn.ReLU(inplace=True),
    "accumulator": Apply(shifted, conv()),
    "mask": Apply(lambda x: x.where(torch.eye(5, 7) > 0, 0.5)),
    "constant part": Apply(lambda x: torch.cat([x, torch.ones_like(x)], dim=3)),
    "broadcast constant": Apply(lambda x, w: x[:, :1] * w, weights(3, 1, 1)),
    "tensor limits": Apply(lambda x, w: x.clamp(w - 1, w), weights(5, 1)),
    "unused": Apply(lambda x: (x.exp(), x.relu())[1]),
    "identity": nn.Identity(),
    "weight norm": nn.utils.parametrizations.weight_norm(conv()),
    "parallel": nn.DataParallel(conv()),
}


@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_imports(name):
    module = (CASES | MORE)[name]
    assert_agrees(bp.load(module, SHAPE), module)


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (classifier(), "Conv ReLU Reshape Dense"),
        (nn.Sequential(Normalise(), nn.Flatten(), nn.Linear(140, 2)), "Reshape Dense"),
        (
            nn.Sequential(CASES["zero pad"], nn.AvgPool2d(2), CASES["mean"]),
            "Conv Conv Conv Reshape",
        ),
        (
            nn.Sequential(conv(), CASES["quick gelu"], conv(2), CASES["mean"]),
            "Conv Gather Scale SiLU Conv Conv Reshape",
        ),
    ],
)
def test_needs_no_more_layers_than_these(module, expected):
    assert kinds(bp.load(module, SHAPE)) == expected


def test_channels_last_input_is_stored_as_it_comes():
    module = Apply(lambda x, f: f(x.permute(0, 3, 1, 2) - 0.5).mean((2, 3)), conv())
    network = bp.load(module, (5, 7, 4))
    assert (network.axes, kinds(network)) == ((0, 1, 2), "Conv Conv Reshape")
    assert_agrees(network, module)


def test_nodes_have_the_users_names_and_layout():
    module = classifier()
    network = bp.load(module, SHAPE)
    x, node = inputs_for(network), network.nodes[1]
    assert node.name == "2"
    assert network.nodes[0].shown(network.stored(x)).equal(x)
    torch.testing.assert_close(node.shown(node.layer(network.stored(x))), module[:3](x))


@pytest.mark.parametrize("last", ["softmax", "log_softmax"])
def test_a_final_softmax_is_left_off(last):
    logits = classifier()
    network = bp.load(Apply(lambda x, f: getattr(F, last)(f(x), dim=1), logits), SHAPE)
    x = inputs_for(network)
    assert network.softmax == last
    torch.testing.assert_close(network(x), logits(x))
    torch.testing.assert_close(network.source(x), getattr(F, last)(logits(x), dim=1))


def through_view(x):
    y = x + 1
    y[:, 0].relu_()
    return y


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 0] = x[:, 1]
    return y + x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.flatten()[0] > 0 else -x, "bool in Apply"),
        (lambda x: x * x.flatten()[0].item(), "item in Apply"),
        (lambda x: torch.from_numpy(x.numpy()) + x, "numpy in Apply"),
        (lambda x: x - x.mean(0), "mixes the samples"),
        (lambda x: x - x[:1], "mix the samples"),
        (lambda x: x.flip(0), "mix the samples"),
        (lambda x: x[0, :3], "mixes the samples"),
        (lambda x: x.view(1, 140), "fails on a batch"),
        (lambda x: x + 1e-9 * torch.randn(7), "random"),
        (lambda x: x * x.relu(), "both factors"),
        (lambda x: x * (x + 1).sigmoid(), "both factors"),
        (lambda x: x * x.flip(2).sigmoid(), "both factors"),
        (lambda x: x * (2 + torch.erf(x)), "erf"),
        (lambda x: 1 / x, "div"),
        (lambda x: x.where(x > 0, F.softplus(x)), "branches"),
        (lambda x: x.half().float(), "rounds to torch.float16"),
        (lambda x: x.softmax(1), "over all the outputs"),
        (lambda x: x.flatten(1).softmax(1) * 2, "not the last"),
        (lambda x: x.flatten(1).softmax(1)[:, :2], "not the last"),
        (lambda x: x.gather(1, x.max(1, keepdim=True)[1]), "argmax"),
        (lambda x: F.dropout(x), r"eval\(\)"),
        (lambda x: x / 0, "weight of inf"),
        (lambda x: (x, x), "one tensor"),
        (lambda x: torch.ones(1, 3), "does not depend"),
        (through_view, "written through another"),
        (assigned, "setitem"),
    ],
)
def test_refuses(function, message):
    with pytest.raises(bp.ModelError, match=message):
        bp.load(Apply(function).eval(), SHAPE)


def spike(x):
    return (x - 100).relu()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_code_is_not_taken_for_a_constant():
    scripted = torch.jit.script(spike)
    with pytest.raises(bp.UnsupportedError, match="TorchScript"):
        bp.load(Apply(lambda x: x + scripted(x)), SHAPE)


def test_every_unsupported_operation_is_listed_by_its_module():
    module = nn.Sequential()
    module.add_module("tokens", nn.Flatten(2))
    module.add_module("block", nn.TransformerEncoderLayer(35, 5, 8, batch_first=True))
    module.add_module("head", Apply(torch.exp))
    with pytest.raises(bp.UnsupportedError) as caught:
        bp.load(module.eval(), SHAPE)
    for line in ("in block.self_attn", "layer_norm in block.norm2", "exp in head"):
        assert line in str(caught.value)


def counting(x, counter):
    counter.running_mean += 1
    return x + counter.running_mean[0]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (batch_norm(), r"culprit.*eval\(\)"),
        (nn.Dropout(), r"culprit.*eval\(\)"),
        (nn.BatchNorm2d(4, track_running_stats=False).eval(), "culprit.*statistics"),
        (Apply(counting, batch_norm()).eval(), "culprit.*own state"),
    ],
)
def test_training_behaviour_is_refused_and_changes_nothing(layer, message):
    module = nn.Sequential()
    module.add_module("culprit", layer)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(bp.ModelError, match=message):
        bp.load(module, SHAPE)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_callers_inputs_and_random_state_are_untouched():
    x = torch.randn(2, *SHAPE)
    before, state = x.clone(), torch.get_rng_state()
    bp.load(nn.ReLU(inplace=True), SHAPE).source(x)
    assert x.equal(before) and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_precisions(dtype):
    module = classifier().to(dtype)
    network = bp.load(module, SHAPE)
    x = inputs_for(network).to(dtype)
    assert network.dtype == network.source(x.float()).dtype == dtype
    torch.testing.assert_close(network(x.double()), module.double()(x.double()), rtol=0, atol=1e-12)


def test_the_default_device_is_not_used():
    with torch.device("meta"):
        networks = {name: bp.load(CASES[name], SHAPE) for name in ("bilinear", "max pool", "clamp")}
    for name, network in networks.items():
        assert_agrees(network, CASES[name])


def test_a_network_is_a_snapshot():
    module = classifier()
    network, original = bp.load(module, SHAPE), copy.deepcopy(module)
    for tensor in module.state_dict().values():
        tensor.data.add_(1)
    module.train()
    assert_agrees(network, original)
    assert_agrees(pickle.loads(pickle.dumps(network)), original)
    assert module[2].training
    assert not network(inputs_for(network)).requires_grad
    assert bp.load(network) is network


@pytest.mark.parametrize("name", ["classifier", "prelu", "arithmetic", "transposed", "min max"])
def test_gradients_reach_the_parameters(name):
    module = CASES.get(name) or classifier()
    if name == "classifier":
        module[2].reset_parameters()
    network = trace(module, SHAPE)
    x, parameters = inputs_for(network), list(module.parameters())
    ours, theirs = (torch.autograd.grad(f(x).square().sum(), parameters) for f in (network, module))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


class Shrink(nn.Module, PiecewiseLinear):
    breakpoints = (-0.5, 0.5)

    def forward(self, z):
        return F.softshrink(z, 0.5)


def test_a_users_activation_is_one_class_and_one_node():
    module = nn.Sequential(conv(), Shrink(), nn.Flatten(), nn.Linear(140, 2))
    network = bp.load(module, SHAPE)
    assert kinds(network) == "Conv Shrink Reshape Dense"
    assert_agrees(network, module)


@pytest.mark.parametrize(
    ("function", "x", "truth"),
    [
        (lambda x: 0.25 - ((x + 2**24).relu() - 2**24).relu(), 0.5, -0.25),
        (lambda x: 0.25 - ((x + 2**54).relu() - 2**54).relu(), 0.5, -0.25),
        (lambda x: 0.25 - (x + 2**54 - 2**54), 0.5, -0.25),
        (lambda x: 0.5 - x * 2**-80 * 2**-80 * 2.0**80 * 2.0**80, 1.0, -0.5),
        (lambda x: x * 1e20 * 1e20 - x * 1e20 * 1e20 - 1, 1.0, -1.0),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_traps_import_and_keep_their_real_value(function, x, truth, dtype):
    lower, upper = point_bounds(bp.load(Apply(function), (1,)), torch.tensor([[x]], dtype=dtype))
    assert not lower > truth and not upper < truth


def test_folding_accounts_for_what_cancels_in_a_bias():
    layer = nn.Linear(2, 1).double()
    layer.weight.data[:], layer.bias.data[:] = torch.tensor([3.0, -3.0]), 0
    mean = torch.tensor([1e15 + 1, 1e15], dtype=torch.float64)
    network = bp.load(Apply(lambda x, f: f((x - mean) / 7), layer), (2,))
    lower, upper = point_bounds(network, torch.zeros(1, 2, dtype=torch.float64))
    assert kinds(network) == "Dense"
    assert lower.item() <= Fraction(-3, 7) <= upper.item()


def test_folding_leaves_extreme_factors_and_shared_values_alone():
    extreme = Apply(lambda x, f: f(x * 2**-80) * 2.0**80, nn.Linear(2, 2))
    shared = Apply(lambda x, f: (y := f(x)) + (2 * y).relu(), nn.Linear(2, 2))
    assert kinds(bp.load(extreme, (2,))) == "Scale Dense Scale"
    assert kinds(bp.load(shared, (2,))) == "Dense Scale ReLU Add"


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (conv(), None, "needs input_shape"),
        (conv(), (3, 5, 7), r"shape \(1, 3, 5, 7\)"),
        (conv(), (4, 0, 7), "positive integers"),
        (conv().state_dict(), SHAPE, "not a OrderedDict"),
        (nn.LazyLinear(2), (3,), "lazy"),
    ],
)
def test_mistakes_are_named(model, shape, message):
    with pytest.raises(bp.ModelError, match=message):
        bp.load(model, shape)


def test_the_check_notices_a_small_difference():
    def drifting(x, f):
        return f(x) * (1.001 if len(x) > 1 else 1.0)

    with pytest.raises(bp.ModelError, match="imported network gives"):
        bp.load(Apply(drifting, classifier()), SHAPE)
