"""Import a `torch.nn.Module`."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def from_module(module: nn.Module, input_shape: Shape) -> Network:
    """The module as it is now. Under `enable_grad`, gradients reach its parameters."""
    if isinstance(module, nn.DataParallel):
        module = module.module
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ModelError(f"{_label(name, part)} is TorchScript: export the model to ONNX")
    state = {k: v.clone() for k, v in chain(module.named_parameters(), module.named_buffers())}
    floats = [tensor for tensor in state.values() if tensor.is_floating_point()]
    dtype, device = (floats[0].dtype, floats[0].device) if floats else (torch.float32, "cpu")
    modes = [part.training for part in module.modules()]

    def run(tracer: Tracer, sample: Tensor) -> Any:
        with _watched(module, tracer), tracer:
            return functional_call(module, state, (sample,))

    def source(inputs: Tensor) -> Tensor:
        with torch.no_grad(), _in_modes(module, modes):
            outputs = functional_call(module, state, (inputs.to(device, dtype, copy=True),))
        return outputs.reshape(len(inputs), -1).to(inputs.device)

    sample = torch.full((1, *input_shape), 0.5, dtype=dtype, device=device)
    return record(run, source, sample, input_shape, list(state.values()), batched=True)


def _label(name: str, part: nn.Module) -> str:
    return name or type(part).__name__


@contextmanager
def _in_modes(module: nn.Module, modes: list[bool]) -> Iterator[None]:
    """Undo, for one call, any `train()` since the import."""
    changed = [p for p, mode in zip(module.modules(), modes, strict=False) if p.training != mode]
    for part in changed:
        part.training = not part.training
    try:
        yield
    finally:
        for part in changed:
            part.training = not part.training


@contextmanager
def _watched(module: nn.Module, tracer: Tracer) -> Iterator[None]:
    """Tell the tracer which submodule is running, and record a user's activation as one node."""
    graph, callers = tracer.graph, []

    def enter(name: str, part: nn.Module, _: Any) -> None:
        callers.append(graph.name)
        graph.name = name
        if isinstance(part, _BATCH_NORMS) and part.training:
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
            if isinstance(part, Activation):
                record_it = partial(resume, copy.deepcopy(part).requires_grad_(False))
                hooks.enter_context(part.register_forward_pre_hook(pause))
                hooks.enter_context(part.register_forward_hook(record_it, prepend=True))
            named = partial(enter, _label(name, part))
            hooks.enter_context(part.register_forward_pre_hook(named, prepend=True))
            hooks.enter_context(part.register_forward_hook(leave))
        yield
