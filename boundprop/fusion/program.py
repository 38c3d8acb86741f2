"""A recorded formula, run on tensors of any shapes that broadcast, with its gradient."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from boundprop.fusion.kernel import Kernel, lanes
from boundprop.fusion.source import Source
from boundprop.fusion.terms import Term, gradients

Shape = tuple[int, ...]

# Fewer entries than this are done sooner by one thread.
_PARALLEL_FROM = 2**14
_CPU = torch.device("cpu")


class Program(NamedTuple):
    inputs: tuple[Term, ...]
    results: tuple[Term, ...]


class Launch(NamedTuple):
    """A program, ready for inputs of certain shapes.

    Attributes:
        targets: The shapes down to which the results are summed.
        buffers: What the kernel writes.
        finished: Those are the targets. Otherwise their first axis is still to be summed.
    """

    program: Program
    targets: tuple[Shape, ...]
    kernel: Kernel
    layout: list[int]
    buffers: list[tuple[Shape, torch.dtype]]
    finished: bool
    parallel: bool

    def __call__(self, values: Sequence[Any]) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values):
            return _Differentiable.apply(self, *values)
        values = [x if isinstance(x, float) else x.resolve_neg().contiguous() for x in values]
        results = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in self.buffers]
        words = [x if isinstance(x, float) else x.data_ptr() for x in values + results]
        self.kernel(torch.get_num_threads() if self.parallel else 1, self.layout, words)
        return results if self.finished else [*map(Tensor.sum_to_size, results, self.targets)]


@lru_cache(4096)
def launch(
    program: Program, shapes: tuple[Shape, ...], targets: tuple[Shape, ...]
) -> Launch | None:
    """None if the shapes broadcast along too many axes for one kernel."""
    full = common_shape([*shapes, (1,)])
    padded = [(1,) * (len(full) - len(shape)) + tuple(shape) for shape in shapes + targets]
    # Threads cannot add into one place, so every buffer keeps the first axis.
    buffers = [(full[0], *shape[1:]) for shape in padded[len(shapes) :]]
    padded[len(shapes) :] = buffers

    # The other axes merge into two, wherever the same tensors have them.
    first, *others = zip(full, *padded, strict=True)
    wide = (sizes for sizes in others if sizes[0] > 1)
    runs = [[*run] for _, run in itertools.groupby(wide, lambda sizes: [n > 1 for n in sizes])]
    if len(runs) > 2:
        return None
    axes = [[*map(math.prod, zip(*run, strict=True))] for run in runs]
    sizes, *merged = zip(first, *[[1] * len(first)] * (2 - len(axes)), *axes, strict=True)

    layout = list(sizes)
    for term, (outer, middle, inner) in zip(program.inputs + program.results, merged, strict=True):
        row = inner * term.dtype.itemsize
        layout += [middle * row * (outer > 1), row * (middle > 1)]
    along_inner = [inner == sizes[2] for _, _, inner in merged]
    for n, term in enumerate(program.inputs):
        along_inner[n] &= not term.weak
    summed_middle = tuple(middle < sizes[1] for _, middle, _ in merged[len(shapes) :])
    return Launch(
        program,
        targets,
        _kernel(program, tuple(along_inner), summed_middle),
        layout,
        [(shape, term.dtype) for shape, term in zip(buffers, program.results, strict=True)],
        finished=tuple(buffers) == targets,
        parallel=full[0] > 1 and math.prod(full) >= _PARALLEL_FROM,
    )


def common_shape(shapes: Sequence[Shape]) -> Shape:
    return np.broadcast_shapes(*set(shapes))


@lru_cache(1024)
def _kernel(program: Program, along_inner: tuple[bool, ...], summed: tuple[bool, ...]) -> Kernel:
    return Kernel(Source(*program, along_inner, summed, lanes()))


@lru_cache(1024)
def _backward(program: Program, given: tuple[bool, ...], wanted: tuple[bool, ...]) -> Program:
    """From the inputs and the gradients of the `given` results to those of the `wanted` inputs."""
    results = list(itertools.compress(program.results, given))
    seeds = [Term("input", (), y.dtype, n) for n, y in enumerate(results, len(program.inputs))]
    inputs = list(itertools.compress(program.inputs, wanted))
    found = gradients(list(zip(results, seeds, strict=True)), inputs)
    return Program((*program.inputs, *seeds), tuple(found))


class _Differentiable(torch.autograd.Function):
    """Keeps only the inputs. The gradient is one more program, which recomputes what it needs."""

    @staticmethod
    def forward(ctx: Any, run: Launch, *values: Any) -> Any:
        ctx.program, ctx.floats = run.program, [x if isinstance(x, float) else None for x in values]
        ctx.save_for_backward(*(None if isinstance(x, float) else x for x in values))
        ctx.set_materialize_grads(False)
        return tuple(run(values))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        values = [x if y is None else y for x, y in zip(ctx.saved_tensors, ctx.floats, strict=True)]
        given, wanted = tuple(seed is not None for seed in seeds), ctx.needs_input_grad[1:]
        targets = tuple(x.shape for x in itertools.compress(values, wanted))
        # Autograd may pass a gradient of zeros that has no memory.
        values += [x if x.data_ptr() else x.new_zeros(x.shape) for x in seeds if x is not None]
        shapes = tuple(() if isinstance(x, float) else x.shape for x in values)
        run = launch(_backward(ctx.program, given, wanted), shapes, targets)
        assert run, "a gradient broadcasts as its formula does"
        found = iter(run(values))
        return None, *(next(found) if needed else None for needed in wanted)
