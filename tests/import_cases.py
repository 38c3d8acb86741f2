"""Small models of every kind that must import, and what a right import of them means."""

import torch
import torch.nn.functional as F
from torch import nn

from boundprop.enclosure import Enclosure, affine
from boundprop.layers import Affine

SHAPE = (4, 5, 7)


class Apply(nn.Module):
    """function(x, *parts)."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Normalise(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.register_buffer("mean", torch.rand(channels, 1, 1))
        self.register_buffer("std", torch.rand(channels, 1, 1) + 0.2)

    def forward(self, x):
        return (x - self.mean) / self.std


def batch_norm(kind=nn.BatchNorm2d, channels=4, **options):
    layer = kind(channels, **options)
    with torch.no_grad():
        for tensor in (*layer.parameters(), layer.running_mean):
            tensor.normal_()
        layer.running_var.uniform_(0.5, 2)
    return layer


def conv(inputs=4, outputs=4, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": 1} | options)


def prelu():
    layer = nn.PReLU(4)
    layer.weight.data = torch.tensor([0.25, -0.5, 2.0, 0.0])
    return layer


def weights(*shape):
    return nn.Parameter(torch.randn(shape))


def in_place_sum(x, layer):
    y = layer(x)
    kept = y
    y += x
    return kept


def in_place_relu(x, layer):
    y = layer(x)
    return torch.relu_(y) + y


def hooked():
    layer = conv()
    layer.register_forward_pre_hook(lambda _, args: (args[0] - 0.5,))
    layer.register_forward_hook(lambda _, args, output: output * 2 + args[0])
    return layer


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def cases():
    """By name, modules that take inputs of SHAPE."""
    chain, signal = nn.Sequential, nn.Flatten(2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = {
            "strided": conv(stride=2),
            "remainder": conv(kernel=2, stride=3, padding=0),
            "dilated": conv(dilation=2, padding=(2, 1)),
            "grouped": conv(outputs=6, groups=2, bias=False),
            "same": conv(kernel=(2, 4), padding="same"),
            "valid": conv(padding="valid"),
            "reflect": conv(padding_mode="reflect"),
            "circular": conv(padding_mode="circular", padding=(1, 2)),
            "replicate": conv(padding_mode="replicate"),
            "zero pad": chain(nn.ZeroPad2d((1, 0, 2, 1)), conv()),
            "constant pad": chain(nn.ConstantPad2d((1, -1, 0, 2), 0.7), conv()),
            "conv1d": chain(signal, nn.Conv1d(4, 2, 3, 2, 2, 2), nn.MaxPool1d(2), nn.AvgPool1d(3)),
            "transposed": nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
            "transposed crop": nn.ConvTranspose2d(4, 2, (2, 3), (3, 1), 2, dilation=(1, 2)),
            "transposed1d": chain(signal, nn.ConvTranspose1d(4, 2, 4, 2, 1)),
            "nearest": chain(nn.Upsample(scale_factor=2), conv()),
            "nearest size": nn.Upsample((8, 9)),
            "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
            "corners": nn.Upsample((7, 4), mode="bilinear", align_corners=True),
            "bicubic": nn.Upsample(scale_factor=2, mode="bicubic"),
            "shuffle": chain(nn.PixelShuffle(2), nn.PixelUnshuffle(2), conv()),
            "max pool": chain(Apply(lambda x: x - 9), nn.MaxPool2d(3, 2, 1), conv()),
            "max ceil": nn.MaxPool2d(2, ceil_mode=True),
            "max ceil padded": nn.MaxPool2d(2, 2, 1, ceil_mode=True),
            "max dilated": nn.MaxPool2d(2, 1, 1, dilation=2),
            "average": nn.AvgPool2d(3, 2, 1),
            "average inside": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            "average ceil": nn.AvgPool2d((3, 4), 3, 1, ceil_mode=True),
            "global average": nn.AdaptiveAvgPool2d(1),
            "global max": nn.AdaptiveMaxPool2d(1),
            "adaptive average": nn.AdaptiveAvgPool2d((3, 2)),
            "adaptive rows": nn.AdaptiveAvgPool2d((1, 7)),
            "mean": Apply(lambda x: x.mean((2, 3))),
            "reductions": Apply(lambda x: x.sum(1).amax(1) + x.mean(1).min(1)[0]),
            "residual": Apply(lambda x, f: (f(x) + x).relu() - x, conv()),
            "broadcast sum": Apply(lambda x: x.mean((2, 3), keepdim=True) - x + x[:, :1]),
            "flat residual": Apply(
                lambda x, f: x.flatten(1) + f(x.flatten(1)), nn.Linear(140, 140)
            ),
            "concatenate": Apply(lambda x, f, g: g(torch.cat([f(x), x], 1)), conv(), conv(8)),
            "concatenate flat": Apply(lambda x: torch.cat([x.flatten(1), x[:, 0, 0].relu()], -1)),
            "stack": Apply(lambda x: torch.stack([x.relu(), x], 2)),
            "slices": Apply(lambda x: x[:, 1:, ::2, -3:].flip(3)[..., 1]),
            "chunk": Apply(lambda x: torch.sub(*x.chunk(2, 1))),
            "view": Apply(lambda x, f: f(x.view(x.size(0), -1)), nn.Linear(140, 3, bias=False)),
            "permute": Apply(
                lambda x, f: f(x.permute(0, 2, 3, 1)).transpose(1, 2), nn.Linear(4, 3)
            ),
            "matmul": Apply(lambda x, a, b: a @ x @ b, weights(2, 5), weights(7, 3)),
            "arithmetic": Apply(lambda x, w: -(1 - 2 * x) / 3 * w, weights(5, 1)),
            "batch norm": chain(conv(), batch_norm(eps=0.5), nn.ReLU(), batch_norm(affine=False)),
            "batch norm 1d": chain(nn.Flatten(), batch_norm(nn.BatchNorm1d, 140), nn.Dropout()),
            "normalised": chain(Normalise(), conv(groups=2)),
            "relu6": chain(Apply(lambda x: 9 * x), nn.ReLU6(inplace=True)),
            "leaky": nn.LeakyReLU(0.1),
            "prelu": prelu(),
            "hardtanh": nn.Hardtanh(-0.3, 0.1),
            "clamp": Apply(lambda x: x.clamp(max=0.7) + x.clamp(min=0.1) + x.clamp(-1.0, 0.5)),
            "min max": Apply(lambda x, w: torch.max(x, w).minimum(torch.tensor(0.9)), weights(7)),
            "max of two": Apply(lambda x, f: torch.max(x, f(x)) - torch.min(f(x), x), conv()),
            "abs": Apply(torch.abs),
            "elu": nn.ELU(0.7),
            "softplus": nn.Softplus(),
            "softplus beta": nn.Softplus(2.0),
            "sigmoid": nn.Sigmoid(),
            "tanh": nn.Tanh(),
            "gelu": nn.GELU(),
            "gelu tanh": nn.GELU("tanh"),
            "gelu spelt": Apply(tanh_gelu),
            "quick gelu": Apply(lambda x: torch.sigmoid(1.702 * x[:, :2]) * x[:, :2]),
            "silu": nn.SiLU(),
            "hardswish": nn.Hardswish(),
            "hardswish spelt": Apply(lambda x: x * F.relu6(x + 3) / 6),
            "hardsigmoid": nn.Hardsigmoid(),
            "in-place sum": Apply(in_place_sum, conv()),
            "in-place relu": Apply(in_place_relu, conv()),
            "hooks": hooked(),
        }
    return {name: module.eval() for name, module in made.items()}


def kinds(network):
    return " ".join(type(node.layer).__name__ for node in network.nodes[1:])


def inputs_for(network, count=3):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, *network.input_shape, generator=generator) * 2


def point_bounds(network, inputs):
    """Bounds on the real-valued network at single points, in the dtype of `inputs`."""
    stored = network.stored(inputs)
    values = [Enclosure.within(stored, torch.zeros_like(stored), stored.new_zeros(len(stored), 0))]
    for node in network.nodes[1:]:
        given = [values[i] for i in node.inputs]
        is_affine = isinstance(node.layer, Affine)
        values.append(affine(node.layer, given) if is_affine else given[0].through(node.layer))
        assert values[-1].shape == node.shape
    return values[-1].bounds()


def assert_agrees(network, module):
    """A bound of zero width encloses the forward pass, tightly."""
    inputs = inputs_for(network)
    with torch.no_grad():
        expected = module(inputs.clone()).flatten(1)
    lower, upper = point_bounds(network, inputs)
    exact = network(inputs.double())
    assert (lower <= exact).all() and (exact <= upper).all()
    assert (upper - lower).max() < 1e-3 * expected.abs().max()
    torch.testing.assert_close(exact.float(), expected, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(network.source(inputs), expected, rtol=1e-4, atol=2e-5)
