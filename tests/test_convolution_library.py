"""The library's float32 convolutions on odd shapes, where it has faults that no rounding covers.

Small whole numbers make every sum exact, so torch's plain float64 loops must give the same.
"""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import boundprop as bp
from boundprop.layers import Conv


def whole(*shape):
    return torch.randint(-3, 4, shape).double()


def check(count, size, channels, outputs, kernel, stride, padding, dilation, groups):
    weight, bias = whole(outputs * groups, channels, *kernel), whole(outputs * groups)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    layer = Conv(weight, bias, size=size, padding=padding, **options)
    x, (top, left, bottom, right) = whole(count, *size, channels * groups).requires_grad_(), padding
    padded = F.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
    y = F.conv2d(padded, weight, **options).permute(0, 2, 3, 1)
    rows = whole(*y.shape)
    field = F.conv_transpose2d(rows.permute(0, 3, 1, 2), weight, **options).permute(0, 2, 3, 1)
    assert layer.linear(x.detach().float()).equal(y.float())
    assert layer(x.detach().float()).equal((y + bias).float())
    (back,) = torch.autograd.grad(y, x, rows)
    assert layer.transpose(rows.float())[0].equal(back.float())
    assert (tracked := layer.linear(x.float())).equal(y.float())
    assert torch.autograd.grad(tracked, x, rows.float())[0].equal(back)
    assert layer.spread(rows.float()).equal(field.float())


def drawn(random):
    """The arguments of `check`, for a kernel that fits its padded map."""

    def pair(*choices):
        first = random.choice(choices)
        return first, random.choice([first, random.choice(choices)])

    while True:
        size, kernel = pair(1, 1, 2, 3, 4, 5, 7, 12, 17, 30), pair(1, 2, 3, 3, 4, 5)
        stride, dilation, sides = (
            pair(1, 1, 2, 2, 3, 7),
            pair(1, 1, 1, 2, 3),
            pair(0, 0, 1, 1, 2, 4),
        )
        padding = sides + random.choice([sides, sides, pair(0, 1, 3)])
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        if all(spans[i] <= size[i] + padding[i] + padding[i + 2] for i in (0, 1)):
            channels, outputs = pair(1, 1, 2, 3, 8, 16, 24)
            count, groups = random.choice([1, 2, 3, 9, 20]), random.choice([1, 1, 1, 2, 8])
            return count, size, channels, outputs, kernel, stride, padding, dilation, groups


@pytest.mark.parametrize("threads", [1, 2])
def test_random_shapes(threads, pytestconfig, monkeypatch):
    random = Random(pytestconfig.getoption("fuzz_seed") + 1000 * threads)
    torch.set_num_threads(threads)
    try:
        for _ in range(pytestconfig.getoption("fuzz_cases") // 4):
            monkeypatch.setattr("boundprop.layers.conv._SMALL_MATRIX", random.choice([0, 2**17]))
            check(*drawn(random))
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "case",
    [
        (8, (12, 3), 1, 2, (3, 3), (1, 3), (1, 1, 1, 1), (1, 1), 1),
        (3, (6, 1), 1, 4, (4, 1), (2, 2), (1, 1, 1, 1), (1, 3), 2),
        (2, (3, 3), 1, 2, (1, 1), (7, 7), (2, 2, 2, 2), (1, 1), 1),
    ],
    ids=["one column", "dilated over padding", "only padding"],
)
def test_known_faults(case):
    check(*case)


def test_a_map_of_one_column_is_bounded_soundly():
    layers = nn.Conv2d(1, 2, 3, (1, 3), 1), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3)
    model, images = nn.Sequential(*layers).eval(), torch.rand(8, 1, 12, 3)
    found = bp.bounds(model, bp.Spec(images, [0] * 8, bp.Linf(1e-3)))
    outputs = model.double()(images.double())
    margins = outputs[:, :1] - outputs[:, 1:]
    assert (found.lower <= margins).all() and (margins - found.lower < 0.05).all()
