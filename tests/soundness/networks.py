"""Random graphs of ordinary torch modules, which then go through the real importer.

Every value is N x C x H x W. A graph grows one named operation at a time, while a batch of images
runs through it, so that each operation can fit its options to the shape that it meets.

Options that are Python numbers are exact in float32. Otherwise the module and its float64 copy
would be different functions.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import boundprop as bp

MAGNITUDES = ("unit", "mixed", "layered", "extreme")
OUTPUTS = 3


class Call(nn.Module):
    """function(*inputs, *constants)."""

    def __init__(self, function, *constants):
        super().__init__()
        self.function = function
        self.constants = nn.ParameterList(constants)

    def forward(self, *inputs):
        return self.function(*inputs, *self.constants)


class Softsign(nn.Module, bp.Smooth):
    """An activation of the user's own."""

    knots = (0.0,)
    increasing = True

    def forward(self, z):
        return z / (1 + z.abs())

    def derivative(self, z):
        return (1 + z.abs()) ** -2


class Dag(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.operands = nn.ModuleList(), []

    def forward(self, x):
        values = [x]
        for part, operands in zip(self.parts, self.operands, strict=True):
            values.append(part(*(values[i] for i in operands)))
        return values[-1]


class Builder:
    """A graph under construction, and its values on a batch of images."""

    def __init__(self, random, magnitudes, images):
        self.random, self.magnitudes, self.pick = random, magnitudes, random.choice
        self.dag, self.values = Dag(), [images]

    @property
    def shape(self):
        return self.values[-1].shape[1:]

    @property
    def last(self):
        return len(self.values) - 1

    def add(self, part, *operands):
        """Apply a module or a function to some values: by default, the latest."""
        part = part if isinstance(part, nn.Module) else Call(part)
        part, operands = part.to(self.values[0].dtype).eval(), operands or (self.last,)
        self.values.append(part(*(self.values[i] for i in operands)))
        self.dag.parts.append(part)
        self.dag.operands.append(operands)
        return self.last

    def numbers(self, *shape):
        values = torch.randn(shape, dtype=torch.float64)
        if self.magnitudes == "mixed":
            return values * 10 ** (1.5 * torch.randn(shape) - 1) * (torch.rand(shape) > 0.2)
        decades = {"unit": 0.3, "layered": 5, "extreme": 25}[self.magnitudes]
        return values * 10 ** self.random.uniform(-decades, decades)

    def weighted(self, part, *operands):
        """Add a convolution or a dense layer, with a bias of the size of its products."""
        part, x = part.to(self.values[0].dtype), self.values[(operands or (-1,))[0]]
        part.weight.copy_(self.numbers(*part.weight.shape) / part.weight[0].numel() ** 0.5)
        if part.bias is not None:
            size = (x.abs().mean() * part.weight.abs().max()).nan_to_num(1.0).clamp_max(1e30)
            part.bias.copy_(torch.randn(part.bias.shape) * size)
        return self.add(part, *operands)

    def earlier(self):
        """A value of the latest one's shape, and another one if there is any."""
        alike = [i for i, x in enumerate(self.values[:-1]) if x.shape[1:] == self.shape]
        return self.pick(alike or [self.last])

    def coin(self, chance=0.5):
        return self.random.random() < chance

    def pair(self, *options):
        return self.pick(options), self.pick(options)


def conv(b):
    channels, *size = b.shape
    groups = b.pick([1, 1, channels])
    kernel, dilation, stride = b.pair(1, 2, 3, 3), b.pair(1, 1, 2), b.pair(1, 1, 2, 3)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = [max(b.pick([0, 1, 2]), -((n - r) // 2)) for n, r in zip(size, reach, strict=True)]
    mode = (
        b.pick(["zeros"] * 4 + ["reflect", "circular", "replicate"]) if min(size) > 2 else "zeros"
    )
    outputs = groups * b.pick([1, 2] if 1 < groups < 3 else [1] if groups > 1 else [2, 3, 4])
    options = stride, tuple(padding), dilation, groups, b.coin(0.8), mode
    b.weighted(nn.Conv2d(channels, outputs, kernel, *options))


def same(b):
    """A convolution that keeps the shape, so that a later sum can reach back past it."""
    channels = b.shape[0]
    kernel, dilation = b.pair(1, 2, 3, 3), b.pair(1, 1, 1, 2)
    b.weighted(nn.Conv2d(channels, channels, kernel, padding="same", dilation=dilation))


def block(b):
    """A residual block, whose shortcut is a convolution when it has a stride."""
    channels, start, stride = b.shape[0], b.last, b.pick([1, 1, 2])
    b.weighted(nn.Conv2d(channels, channels, 3, stride, 1))
    activation(b, "relu")
    same(b)
    branch = b.last
    if stride > 1:
        start = b.weighted(nn.Conv2d(channels, channels, 1, stride), start)
    b.add(torch.add, branch, start)


def conv1d(b):
    channels, height, _ = b.shape
    b.add(lambda x: x.flatten(2))
    b.weighted(nn.Conv1d(channels, 2, 3, padding=1))
    b.add(lambda x: x.unflatten(2, (height, -1)))


def transposed(b):
    stride = b.pair(1, 2) if max(b.shape[1:]) < 8 else (1, 1)
    extra = tuple(b.random.randrange(step) for step in stride)
    b.weighted(nn.ConvTranspose2d(b.shape[0], 2, 3, stride, b.pair(0, 1), extra))


def upsample(b):
    b.add(lambda x: x[..., :5, :5])
    b.add(nn.Upsample(scale_factor=2, mode=b.pick(["nearest", "bilinear"])))


def pool(kind, b):
    kernel = b.pick([2, 3])
    padding = 1 if min(b.shape[1:]) < kernel else b.pick([0, 1, 1])
    options = {} if kind is nn.MaxPool2d else {"count_include_pad": b.coin()}
    if b.coin():
        b.add(lambda x: -x.abs() - 0.125)  # padding with zeros shows only on negative values
    b.add(kind(kernel, b.pick([1, 2, 2]), padding, ceil_mode=b.coin(), **options))


def dense(b):
    shape = b.pick([(6, 1, 1), (2, 2, 3)])
    b.add(nn.Flatten())
    b.weighted(nn.Linear(*b.shape, math.prod(shape), b.coin(0.8)))
    b.add(lambda x: x.view(x.size(0), *shape))


def batch_norm(b):
    channels = b.shape[0]
    norm = nn.BatchNorm2d(channels, eps=b.pick([2.0**-17, 0.5])).double()
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.copy_(b.numbers(channels))
    norm.running_var.copy_(b.numbers(channels).abs())
    b.add(norm)


def normalise(b):
    shape = b.pick([(1,), (b.shape[0], 1, 1), b.shape])
    mean, spread = b.numbers(*shape), b.numbers(*shape)
    b.add(Call(lambda x, m, s: (x - m) / s, mean, spread.masked_fill(spread == 0, 1)))


def cancel(b):
    """Add a large number and take it away again, with a layer between that stops any folding."""
    large = 2.0 ** b.random.randint(8, 26)
    b.add(lambda x: (x + large).relu() - large)


def pad(b):
    widths, value = (*b.pair(0, 1, 2), *b.pair(0, 1)), b.pick([0.0, 0.0, -1.5])
    b.add(lambda x: F.pad(x, widths, value=value))


def concatenate(b):
    axis = b.pick([1, 1, 2, 3])
    b.add(lambda x, y: torch.cat([x, y], axis), b.last, b.earlier())
    b.add(lambda x: x[:, -5:, -12:, -12:])


MOVES = [
    lambda x: x.transpose(2, 3),
    lambda x: x.flip(1, 3),
    lambda x: x[:, :, ::2],
    lambda x: x.roll(1, 2),
    lambda x: x[:, :, :4].permute(0, 2, 3, 1),
]

AFFINE = {
    "conv": conv,
    "same": same,
    "block": block,
    "dense": dense,
    "conv1d": conv1d,
    "transposed": transposed,
    "upsample": upsample,
    "last_axis": lambda b: b.weighted(nn.Linear(b.shape[2], 4)),
    "max_pool": partial(pool, nn.MaxPool2d),
    "average_pool": partial(pool, nn.AvgPool2d),
    "adaptive_pool": lambda b: b.add(
        b.pick([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(b.pair(1, 2, 3))
    ),
    "centre": lambda b: b.add(lambda x: x - x.mean((2, 3), keepdim=True)),
    "batch_norm": batch_norm,
    "normalise": normalise,
    "cancel": cancel,
    "pad": pad,
    "move": lambda b: b.add(b.pick(MOVES)),
    "concatenate": concatenate,
    "add": lambda b: b.add(b.pick([torch.add, torch.sub]), b.last, b.earlier()),
    "maximum": lambda b: b.add(b.pick([torch.maximum, torch.minimum]), b.last, b.earlier()),
}

ACTIVATIONS = {
    "relu": lambda b: nn.ReLU(),
    "leaky_relu": lambda b: nn.LeakyReLU(b.pick([2.0**-7, 0.25, -0.5, 3.0])),
    "prelu": lambda b: Call(F.prelu, torch.randn(b.shape[0])),
    "abs": lambda b: torch.abs,
    "relu6": lambda b: nn.ReLU6(),
    "hardtanh": lambda b: nn.Hardtanh(*torch.randn(2).sort().values.tolist()),
    "clamp": lambda b: partial(torch.clamp, **{b.pick(["min", "max"]): torch.randn(()).item()}),
    "sigmoid": lambda b: nn.Sigmoid(),
    "tanh": lambda b: nn.Tanh(),
    "elu": lambda b: nn.ELU(b.pick([1.0, 0.25, 2.5])),
    "softplus": lambda b: nn.Softplus(b.pick([1.0, 0.5, 8.0]), b.pick([20.0, 1.0])),
    "gelu": lambda b: nn.GELU(b.pick(["none", "tanh"])),
    "silu": lambda b: nn.SiLU(),
    "hardswish": lambda b: nn.Hardswish(),
    "own": lambda b: Softsign(),
}


def activation(b, name):
    """Sometimes a gain first spreads the neurons over all of the function's pieces, or a shift
    brings half of them to 0, where even a small set is unstable."""
    if name != "relu" and b.coin(0.7):
        typical = b.values[-1].abs().mean().nan_to_num(1.0).clamp(1e-30, 1e30)
        b.add(Call(torch.mul, b.pick([3, 10, 30]) / typical))
    if b.coin(0.4):
        clean = b.values[-1][0].nan_to_num(0.0, 0.0, 0.0).clamp(-1e30, 1e30)
        b.add(Call(torch.sub, clean * (torch.rand(b.shape) < 0.5)))
    b.add(ACTIVATIONS[name](b))


@torch.no_grad()
def build(random, names, magnitudes, images):
    """A module with these operations in order, in the images' dtype."""
    b = Builder(random, magnitudes, images)
    for name in names:
        if name in AFFINE:
            AFFINE[name](b)
        else:
            activation(b, name)
    b.add(nn.Flatten())
    if b.coin(0.8):
        b.weighted(nn.Linear(*b.shape, OUTPUTS))
    else:
        kept = torch.randint(*b.shape, (OUTPUTS,)).tolist()
        b.add(lambda x: x[:, kept])
    return b.dag.eval().requires_grad_(False)
