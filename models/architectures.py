"""The architectures of the experiments. Each takes images in [0, 1] and gives ten logits."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

MNIST = (1, 28, 28), [0.1307], [0.3081]
FASHION = (1, 28, 28), [0.2860], [0.3530]
CIFAR = (3, 32, 32), [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]


class Normalise(nn.Module):
    """Inside the model, so that a perturbation acts on the image itself."""

    def __init__(self, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


def convolutional(
    data: tuple, convolutions: Sequence[tuple[int, int, int]], hidden: int, norm: bool = False
) -> nn.Sequential:
    """ReLU convolutions, each as (channels, kernel, stride), and then two linear layers."""
    (channels, side, _), mean, deviation = data
    layers: list[nn.Module] = [Normalise(mean, deviation)]
    for width, kernel, stride in convolutions:
        layers.append(nn.Conv2d(channels, width, kernel, stride, padding=1))
        layers += [nn.BatchNorm2d(width), nn.ReLU()] if norm else [nn.ReLU()]
        channels, side = width, (side + 2 - kernel) // stride + 1
    head = nn.Linear(channels * side**2, hidden), nn.ReLU(), nn.Linear(hidden, 10)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def fashion_small() -> nn.Module:
    """The demo's network: 2,452 ReLUs."""
    return convolutional(FASHION, [(8, 4, 2), (16, 4, 2)], 100)


def mnist_deepg() -> nn.Module:
    """DeepG's network for MNIST: 9,608 ReLUs."""
    return convolutional(MNIST, [(32, 4, 2), (64, 4, 2)], 200)


def mnist_medium() -> nn.Module:
    """The same at half the width: 4,804 ReLUs."""
    return convolutional(MNIST, [(16, 4, 2), (32, 4, 2)], 100)


def fashion_medium() -> nn.Module:
    """The same layers, for Fashion-MNIST."""
    return convolutional(FASHION, [(16, 4, 2), (32, 4, 2)], 100)


def cifar_deep() -> nn.Module:
    """The deep network of the OVAL benchmark: 6,756 ReLUs."""
    return convolutional(CIFAR, [(8, 4, 2), (8, 3, 1), (8, 3, 1), (8, 4, 2)], 100)


def cnn7(width: int = 16) -> nn.Module:
    """Five convolutions with BatchNorm, for CIFAR-10: 57,856 ReLUs at the default width."""
    narrow, wide = (width, 3, 1), (2 * width, 3, 1)
    return convolutional(CIFAR, [narrow, narrow, (2 * width, 3, 2), wide, wide], 512, norm=True)


class Block(nn.Module):
    """ResNet's basic block. Its branch starts switched off, so bounds start narrow."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        self.branch = nn.Sequential(
            *_normalised(channels, width, 3, stride), nn.ReLU(), *_normalised(width, width, 3, 1)
        )
        self.shortcut = nn.Sequential(*_normalised(channels, width, 1, stride) * (stride > 1))
        nn.init.zeros_(self.branch[-1].weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def _normalised(channels: int, width: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(width)]


def resnet18() -> nn.Module:
    """ResNet-18 for CIFAR-10: 557,056 ReLUs."""
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = Normalise(*CIFAR[1:]), *_normalised(3, 64, 3, 1), nn.ReLU()
    head = nn.AvgPool2d(4), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *itertools.starmap(Block, itertools.pairwise(widths)), *head)
