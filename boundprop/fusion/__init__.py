"""Elementwise formulas, written once in torch and run as one pass over memory.

Torch reads and writes whole tensors for every operation, and a bound with its rounding has dozens
of them for each layer. `@fused` records such a formula and compiles it, in some tens of
milliseconds, the first time that it meets CPU tensors. On any other device it runs as written.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, wraps
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import Parameter

from boundprop.fusion.program import Launch, Program, common_shape, launch
from boundprop.fusion.terms import Sum, Term

Formula = TypeVar("Formula", bound=Callable[..., Any])

DEVICES = {torch.device("cpu")}


def fused(formula: Formula) -> Formula:
    """Compile a formula that gives a tensor, or a plain or named tuple of them.

    It may use what `Term` has, and other fused formulas. Each result has the shape to which all the
    tensors broadcast, or is a `sum` along one axis of that.

    The arguments are positional: tensors, floats, and hashable options. Each value of an option is
    compiled anew, unless it has a false `fusable`, which makes the formula run as written.
    """

    @wraps(formula)
    def run(*arguments: Any) -> Any:
        signature: list[Hashable] = []
        values: list[Any] = []
        for x in arguments:
            if isinstance(x, float):
                signature.append(float)
                values.append(x)
            elif type(x) in (Tensor, Parameter) and unpack_dual(x).tangent is None:
                signature.append((x.dtype, x.shape, x.device))
                values.append(x)
            elif getattr(x, "fusable", not isinstance(x, Tensor)):
                signature.append(_Option(x))
            else:
                return formula(*arguments)
        call = _call(formula, *signature)
        return formula(*arguments) if call is None else call.pack(call.launch(values))

    return cast(Formula, run)


class _Option(NamedTuple):
    value: Any


class _Call(NamedTuple):
    """A formula, ready for certain shapes. `axes` has the one along which each result is summed,
    if any is.
    """

    launch: Launch
    axes: tuple[int | None, ...] | None
    build: Callable[[Sequence[Tensor]], Any]

    def pack(self, results: Sequence[Tensor]) -> Any:
        if self.axes is None:
            return self.build(results)
        pairs = zip(results, self.axes, strict=True)
        return self.build([y if axis is None else y.squeeze(axis) for y, axis in pairs])


@lru_cache(4096)
def _call(formula: Callable[..., Any], *signature: Any) -> _Call | None:
    """None if the formula is to run as written."""
    tensors = [x for x in signature if type(x) is tuple]
    for dtype, shape, device in tensors:
        if device not in DEVICES or dtype not in (torch.float32, torch.float64) or 0 in shape:
            return None
    program, axes, build = _recorded(formula, *(x[0] if x in tensors else x for x in signature))
    shapes = tuple(x[1] if x in tensors else () for x in signature if type(x) is not _Option)
    full = common_shape(shapes)
    axes = tuple(axis and axis % len(full) for axis in axes)
    targets = tuple(tuple(1 if k == axis else n for k, n in enumerate(full)) for axis in axes)
    ready = launch(program, shapes, targets)
    summed = any(axis is not None for axis in axes)
    return _Call(ready, axes if summed else None, build) if ready else None


@lru_cache(1024)
def _recorded(formula: Callable[..., Any], *kinds: Any) -> tuple[Program, Any, Any]:
    """The program, and the `axes` and `build` of its calls. A kind is a dtype, float or option."""
    inputs, arguments = list[Term](), list[Any]()
    for kind in kinds:
        if not isinstance(kind, _Option):
            dtype = torch.float64 if kind is float else kind
            inputs.append(Term("input", (), dtype, len(inputs), weak=kind is float))
        arguments.append(kind.value if isinstance(kind, _Option) else inputs[-1])
    found = formula(*arguments)
    single = isinstance(found, Term | Sum)
    sums = [y if isinstance(y, Sum) else Sum(y, None) for y in ([found] if single else found)]
    results, axes = zip(*sums, strict=True)
    if any(y.dtype == torch.bool for y in results):
        raise TypeError("a fused formula gives floats, not a mask")
    build = itemgetter(0) if single else getattr(found, "_make", tuple)
    return Program(tuple(inputs), results), axes, build
