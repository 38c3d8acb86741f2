"""One training loop, for every loss."""

import math
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from boundprop.errors import ModelError, SpecError
from boundprop.io.atomic import writable
from boundprop.io.digest import digest
from boundprop.specs import checks
from boundprop.specs.properties import check_classes
from boundprop.training.batch import evaluating
from boundprop.training.files import Location, resume, save_checkpoint
from boundprop.training.losses import Loss, check_loss
from boundprop.training.warm_up import Schedule

# Over this last share of the steps, the learning rate falls to 0 along a line.
_COOL_DOWN = 0.2
_LARGEST_GRADIENT = 10.0


@dataclass(frozen=True)
class Epoch:
    """An epoch's number from 1, its mean loss, the share of the radius at its end, and its time."""

    number: int
    loss: float
    radius: float
    seconds: float


def fit(
    model: nn.Module,
    images: Any,
    labels: Any,
    loss: Loss,
    *,
    epochs: int,
    batch_size: int = 128,
    learning_rate: float = 5e-4,
    schedule: Schedule = Schedule(),  # noqa: B008  (it is immutable)
    seed: int = 0,
    checkpoint: Location | None = None,
    progress: bool = False,
) -> list[Epoch]:
    """Train a model in place with Adam, on the device that it is on, and leave it in eval mode.

    Args:
        images: N inputs, as floats, or as uint8 that stand for 0 to 1.
        labels: N classes.
        schedule: How the radius grows.
        seed: Of the order of the images and every other draw. The caller's generators are restored.
        checkpoint: A file to write after each epoch. If it exists, training goes on from there,
            and ends as it would have with no interruption.
        progress: Whether to report to standard error.
    """
    for name, number, least in (
        ("epochs", epochs, 1),
        ("batch_size", batch_size, 1),
        ("seed", seed, 0),
    ):
        checks.whole(name, number, least)
    checks.positive("learning_rate", learning_rate)
    if not isinstance(schedule, Schedule):
        raise SpecError(f"{schedule!r} is not a schedule: use Schedule(start, end)")
    check_loss(loss)
    data = _Data(model, images, labels)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    history: list[Epoch] = []
    if checkpoint is not None:
        run = {
            "model": repr([(name, t.shape) for name, t in model.state_dict().items()]),
            "data": digest([*map(digest, data.images.split(1024)), data.labels]),
            "loss": digest(loss),
            "epochs": int(epochs),
            "batch_size": int(batch_size),
            "learning_rate": float(learning_rate),
            "schedule": digest(schedule),
            "seed": int(seed),
        }
        if writable(checkpoint).exists():
            history = [Epoch(**epoch) for epoch in resume(checkpoint, model, optimizer, run)]

    # Batches are even, since a last one of a single image would break BatchNorm.
    steps = max(len(data.labels) // batch_size, 1)
    device = data.like.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        model.train()
        for epoch in range(len(history), epochs):
            torch.manual_seed(hash((seed, epoch)))
            started, total = time.perf_counter(), 0.0
            for step, chosen in enumerate(torch.randperm(len(data.labels)).tensor_split(steps)):
                done = (epoch + step / steps) / epochs
                radius = schedule(done)
                optimizer.param_groups[0]["lr"] = learning_rate * min((1 - done) / _COOL_DOWN, 1)
                total += _step(model, optimizer, loss(model, *data[chosen], radius))
                so_far = Epoch(epoch + 1, total / (step + 1), radius, time.perf_counter() - started)
                if progress:
                    _report(so_far, epochs, (step + 1) / steps)
            history.append(so_far)
            if checkpoint is not None:
                save_checkpoint(checkpoint, model, optimizer, run, list(map(asdict, history)))
    model.zero_grad()
    model.eval()
    return history


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    size = nn.utils.clip_grad_norm_(model.parameters(), _LARGEST_GRADIENT).item()
    if not math.isfinite(loss.item() + size):
        raise ModelError(
            f"training diverged, with a loss of {loss.item():g} and a gradient of {size:g}: "
            "lower the learning rate, grow the radius more slowly, or start from `initialise`"
        )
    optimizer.step()
    return loss.item()


def _report(epoch: Epoch, epochs: int, done: float) -> None:
    """One line for each epoch, which on a terminal is rewritten at every step."""
    if done == 1 or sys.stderr.isatty():
        print(
            f"epoch {epoch.number}/{epochs} {done:4.0%}  loss {epoch.loss:8.4f}  "
            f"radius {epoch.radius:4.0%}  {epoch.seconds:.0f} s",
            end="\n" if done == 1 else "\r",
            file=sys.stderr,
            flush=True,
        )


class _Data:
    """A training set, checked against the model. Only a batch at a time is converted and moved."""

    def __init__(self, model: nn.Module, images: Any, labels: Any) -> None:
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise ModelError(f"only an nn.Module with parameters can be trained, not {model!r}")
        self.like = next(model.parameters())
        self.images = torch.as_tensor(images).detach()
        self.labels = checks.classes("labels", labels)
        shape, dtype = tuple(self.images.shape), self.images.dtype
        if len(shape) < 2 or not self.images.numel() or len(self.labels) != shape[0]:
            raise SpecError(f"there are {len(self.labels)} labels for a batch of shape {shape}")
        if dtype != torch.uint8 and not dtype.is_floating_point:
            raise SpecError(f"images must be floats or uint8, not {dtype}")
        if not all(map(math.isfinite, self.images.aminmax())):
            checks.finite("images", self.images)
        try:
            with evaluating(model), torch.no_grad():
                classes = model(self[torch.arange(1)][0]).shape[1]
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(
                f"the model fails on an input of shape {shape[1:]}: {error}"
            ) from error
        check_classes("label", self.labels, classes)

    def __getitem__(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images[chosen].to(self.like)
        images = images / 255 if self.images.dtype == torch.uint8 else images
        return images, self.labels[chosen].to(images.device)
