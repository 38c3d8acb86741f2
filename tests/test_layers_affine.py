"""The contract of an affine layer, checked against its dense matrix."""

import math

import pytest
import torch
import torch.nn.functional as F
from soundness.exact import Matrix, rational

from boundprop.enclosure import Enclosure, affine
from boundprop.layers import Add, Concat, Conv, Dense, Gather, Reshape, Scale


def weights(*shape, scale=1.0):
    """float64 numbers of mixed sizes, which float32 cannot hold."""
    return torch.randn(shape, dtype=torch.float64) * 10 ** torch.randn(shape).double() * scale


def conv(scale, kernel=(3, 3), groups=1, **options):
    weight = weights(2, 2 // groups, *kernel, scale=scale)
    layer = Conv(weight, weights(2, scale=scale), size=(4, 5), groups=groups, **options)
    return layer, [(4, 5, 2)]


# Each makes a layer with weights of about `scale`, and gives the shapes of its inputs.
LAYERS = {
    "dense": lambda s: (Dense(weights(4, 9, scale=s), weights(4, scale=s)), [(9,)]),
    "dense-last-axis": lambda s: (Dense(weights(2, 3, scale=s)), [(4, 3)]),
    "scale": lambda s: (Scale(weights(3, scale=s), weights(2, 1, scale=s)), [(2, 3)]),
    "conv": lambda s: conv(s, padding=(1, 1, 1, 1)),
    "conv-remainder": lambda s: conv(s, kernel=(3, 2), stride=(2, 2)),
    "conv-uneven": lambda s: conv(s, kernel=(2, 2), stride=(1, 3), padding=(0, 2, 1, 0)),
    "conv-dilated": lambda s: conv(s, dilation=(2, 2), groups=2, padding=(2, 1, 2, 1)),
    "conv-overpadded": lambda s: conv(s, kernel=(1, 1), stride=(2, 2), padding=(2, 2, 2, 2)),
    "add": lambda s: (Add((-1, 1, -1)), [(2, 3)] * 3),
    "reshape": lambda s: (Reshape((2, 3), (6,)), [(2, 3)]),
    "gather": lambda s: (Gather((2, 3), torch.tensor([[5, 0], [0, 2], [0, 5]])), [(2, 3)]),
    "concat": lambda s: (Concat(((2, 3), (4,))), [(2, 3), (4,)]),
}
every = pytest.mark.parametrize("name", LAYERS)


def flat(tensors):
    return torch.cat([x.flatten(1) for x in tensors], 1)


@every
def test_transpose_is_the_adjoint(name):
    layer, shapes = LAYERS[name](1.0)
    inputs = [weights(3, *shape) for shape in shapes]
    output = layer.linear(*inputs)
    rows = weights(*output.shape)
    back = layer.transpose(rows)
    assert [part.shape for part in back] == [x.shape for x in inputs]
    torch.testing.assert_close((flat(back) * flat(inputs)).sum(1), flat([rows * output]).sum(1))


@every
def test_magnitude_is_the_dense_absolute_value(name):
    layer, shapes = LAYERS[name](1.0)
    radii = [weights(3, *shape).abs() for shape in shapes]
    expected = flat(radii) @ Matrix(layer, shapes).weight.abs()
    torch.testing.assert_close(layer.magnitude(*radii).flatten(1), expected, rtol=1e-13, atol=0)


@every
def test_the_declared_lengths_of_sums_are_not_too_short(name):
    layer, shapes = LAYERS[name](1.0)
    weight = Matrix(layer, shapes).weight
    copies = int(((weight == 0) | (weight.abs() == 1)).all())
    assert layer.terms >= (weight != 0).sum(0).max() - copies
    assert layer.fan_out >= (weight != 0).sum(1).max() - copies


@pytest.mark.parametrize("channels", [1, 3, 8, 16, 24])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [
        ((3, 3), (1, 1), (1, 1)),
        ((2, 5), (1, 1), (2, 1)),
        ((4, 4), (2, 2), (1, 1)),
        ((3, 2), (2, 2), (1, 2)),
        ((1, 3), (1, 3), (1, 1)),
        ((2, 1), (3, 1), (1, 1)),
    ],
)
def test_large_rows_are_transposed_by_blocks_as_torch_would(
    channels, kernel, stride, dilation, monkeypatch
):
    monkeypatch.setattr("boundprop.layers.conv._SMALL_MATRIX", 0)
    weight = weights(4, channels, *kernel)
    for size in (7, 8), (8, 9), (10, 10):
        layer = Conv(weight, size=size, stride=stride, dilation=dilation, padding=(1, 1, 1, 1))
        x = weights(2, *size, channels).requires_grad_()
        rows = weights(*layer(x).shape)
        torch.testing.assert_close(layer.transpose(rows), torch.autograd.grad(layer(x), x, rows))
        whole = F.conv_transpose2d(
            rows.permute(0, 3, 1, 2), weight, None, stride, 0, 0, 1, dilation
        )
        torch.testing.assert_close(layer.spread(rows).permute(0, 3, 1, 2), whole)


@pytest.mark.parametrize("count", [70, 130])
def test_a_large_matrix_gives_the_same_products(count):
    weight, bias = torch.randn(300, 1000) / 30, torch.randn(300)
    layer, x, rows = Dense(weight, bias), torch.randn(count, 1000), torch.randn(count, 300)
    torch.testing.assert_close(layer(x), F.linear(x, weight, bias), atol=1e-4, rtol=0)
    torch.testing.assert_close(layer.transpose(rows)[0], rows @ weight, atol=1e-4, rtol=0)


def test_conv_is_torchs_in_the_stored_layout():
    layer, _ = conv(1.0, groups=2, stride=(2, 1), dilation=(1, 2), padding=(0, 2, 1, 0))
    x = weights(3, 2, 4, 5)
    padded = F.pad(x, (2, 0, 0, 1))
    expected = F.conv2d(padded, layer.weight.value, layer.bias.value, (2, 1), 0, (1, 2), 2)
    torch.testing.assert_close(layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), expected)


@every
@pytest.mark.parametrize(
    ("centre", "dtype"),
    [(torch.float32,) * 2, (torch.float64, torch.float32), (torch.float64,) * 2],
    ids=["f32", "mixed", "f64"],
)
def test_rounding_is_covered_in_exact_arithmetic(name, centre, dtype):
    """The error of the result is at least the exact worst case over the input's enclosure."""
    scales = [(1, 1, 0), (1, 1, 1), (1, 0, 1), (1e-44, 1e30, 1e30), (1e30, 1e-43, 0), (1e-25,) * 3]
    for of_weights, of_centre, of_generators in scales:
        layer, shapes = LAYERS[name](of_weights)
        matrix, radius = Matrix(layer, shapes), torch.rand(1, 2, dtype=dtype)
        inputs = [
            Enclosure(
                weights(1, *shape, scale=of_centre).to(centre),
                weights(1, 2, *shape, scale=of_generators).to(dtype),
                weights(1, *shape, scale=of_generators).abs().to(dtype),
                radius,
            ).widened(math.sqrt(torch.finfo(dtype).tiny))
            for shape in shapes
        ]
        result = affine(layer, inputs)
        weight = rational(matrix.weight)
        centres = matrix(rational(flat(x.centre for x in inputs)))
        generators = rational(flat(x.generators[0] for x in inputs)) @ weight
        needed = (
            abs(centres - rational(result.centre.flatten(1)))
            + rational(radius) @ abs(generators - rational(result.generators[0].flatten(1)))
            + rational(flat(x.error for x in inputs)) @ abs(weight)
        )
        assert (needed <= rational(result.error.flatten(1))).all(), (of_weights, of_centre)
