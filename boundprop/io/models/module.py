"""Import a `torch.nn.Module`."""

import copy
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from boundprop.errors import ModelError
from boundprop.io.models.elementwise import activated
from boundprop.io.models.record import record
from boundprop.io.models.tracer import TRAINING, Tracer
from boundprop.layers import Activation, Shape
from boundprop.network import Network

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# For the length of a call the user's module holds our weights and hooks, so calls take turns.
_BORROWED = threading.RLock()


def from_module(module: nn.Module, input_shape: Shape) -> Network:
    """The module as it is now. Under `enable_grad`, gradients reach its parameters."""
    if isinstance(module, nn.DataParallel):
        module = module.module
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ModelError(f"{_label(name, part)} is TorchScript: export the model to ONNX")
        if any(map(nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise ModelError(f"{_label(name, part)} is lazy and has no weights yet")
    snapshot = _Snapshot(module)

    def run(tracer: Tracer, sample: Tensor) -> Any:
        with _BORROWED, _eager(), _watched(module, tracer), torch.enable_grad(), tracer:
            return functional_call(module, snapshot.state, (sample,))

    sample = torch.full((1, *input_shape), 0.5, dtype=snapshot.dtype, device=snapshot.device)
    return record(run, snapshot, sample, input_shape, [*snapshot.state.values()], batched=True)


class _Snapshot:
    """Runs the user's module with the weights and the modes that it had at the import."""

    def __init__(self, module: nn.Module) -> None:
        named = chain(module.named_parameters(), module.named_buffers())
        with _BORROWED:
            self.module, self.state = module, {name: tensor.clone() for name, tensor in named}
            self.modes = [(part, part.training) for part in module.modules()]
        floats = (tensor for tensor in self.state.values() if tensor.is_floating_point())
        first = next(floats, torch.empty(0, device="cpu"))
        self.dtype, self.device = first.dtype, first.device

    def __call__(self, inputs: Tensor) -> Tensor:
        given = inputs.to(self.device, self.dtype, copy=True)
        with _BORROWED, _eager(), torch.no_grad(), ExitStack() as restore:
            for part, training in self.modes:
                if part.training != training:
                    restore.callback(setattr, part, "training", part.training)
                    part.training = training
            outputs = functional_call(self.module, self.state, (given,))
        return outputs.reshape(len(inputs), -1).to(inputs.device)


def _eager() -> AbstractContextManager[Any]:
    """See through `torch.compile`, without the slow import of its machinery if nobody uses it."""
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


def _label(name: str, part: nn.Module) -> str:
    return name or type(part).__name__


@contextmanager
def _watched(module: nn.Module, tracer: Tracer) -> Iterator[None]:
    """Tell the tracer which submodule is running, and record a user's activation as one node."""
    graph, callers = tracer.graph, []

    def enter(name: str, part: nn.Module, _: Any) -> None:
        callers.append(graph.name)
        graph.name = name
        if isinstance(part, BATCH_NORMS) and part.training:
            raise ModelError(f"{name} ({type(part).__name__}): {TRAINING}")

    def leave(*_: Any) -> None:
        graph.name = callers.pop()

    def pause(*_: Any) -> None:
        tracer.paused = True

    def resume(layer: Activation, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if (x := tracer.value(args[0])) is not None:
            tracer.bind(output, activated(x, layer))
        tracer.paused = False

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if issubclass(type(part), Activation):
                record_it = partial(resume, copy.deepcopy(part).requires_grad_(False))
                hooks.enter_context(part.register_forward_pre_hook(pause))
                hooks.enter_context(part.register_forward_hook(record_it, prepend=True))
            named = partial(enter, _label(name, part))
            hooks.enter_context(part.register_forward_pre_hook(named, prepend=True))
            hooks.enter_context(part.register_forward_hook(leave))
        yield
