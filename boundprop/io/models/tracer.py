"""Record a model by running it on one sample and watching every torch call.

Each call runs for real, so shapes, control flow on shapes, and aliasing are torch's own. A call on
a tensor that depends on the input also runs its rule, which extends the graph. A call with no rule
becomes an opaque node and the run goes on, so that one error can list everything that is missing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from boundprop.io.models import pooling, products  # noqa: F401  (they register rules)
from boundprop.io.models.graph import RULES, Graph, Opaque, Refused, Value, unbatched

_MOVES = set(
    """T mT t transpose swapaxes swapdims permute movedim moveaxis flatten unflatten ravel squeeze
    unsqueeze expand broadcast_to repeat repeat_interleave tile getitem select narrow index_select
    gather split split_with_sizes tensor_split chunk unbind flip fliplr flipud roll rot90
    pixel_shuffle pixel_unshuffle channel_shuffle""".split()  # noqa: SIM905
)
_RESHAPES = {"view", "reshape", "view_as", "reshape_as"}
_COPIES = set(
    """clone contiguous detach data requires_grad to type type_as float double half bfloat16 cpu
    cuda positive pos""".split()  # noqa: SIM905
)
_BLIND = set(
    """shape size dim ndim ndimension numel nelement len dtype device layout stride is_cuda
    is_cpu is_contiguous is_floating_point is_complex is_nested is_sparse is_quantized is_leaf
    grad_fn get_device repr format hash zeros_like ones_like full_like new_zeros
    new_ones new_full new_tensor""".split()  # noqa: SIM905
)
_RANDOM = set(
    """rand randn randint randperm rand_like randn_like randint_like normal uniform bernoulli
    multinomial poisson exponential random""".split()  # noqa: SIM905
)
_WRITES = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
TRAINING = "it is in training mode: call eval() on the model"


class Tracer(TorchFunctionMode):
    """The values of the tensors that depend on `sample`.

    Attributes:
        sample: The input to run the model on.
        refusals: What was refused outright, by the user's name for it.
        paused: While set, calls run unrecorded.
    """

    def __init__(self, graph: Graph, sample: Tensor, frozen: Sequence[Tensor]) -> None:
        """`frozen` are private copies of weights, which layers may share."""
        super().__init__()
        self._leaf, self._differentiable = sample.clone().requires_grad_(), torch.is_grad_enabled()
        with torch.enable_grad():
            self.sample = sample = self._leaf.clone()
        self.graph, self.paused = graph, False
        self.refusals: list[tuple[str, Opaque]] = []
        self._frozen = {id(tensor) for tensor in frozen}
        self._values = {id(sample): graph.input}
        # Every result is kept alive, so that no id or address is used twice.
        self._kept = [sample]
        self._own = {_memory(sample)}
        # For memory that depends on the input, the tensors on it whose values are known. A write
        # in place leaves only the tensor that was written to.
        self._current = {_memory(sample): {id(sample)}}

    def value(self, tensor: Tensor) -> Value | None:
        """The value of a tensor, or None for a constant."""
        if tensor.numel() and id(tensor) not in self._current.get(_memory(tensor), {id(tensor)}):
            stale = Opaque("a view", "its memory was written through another tensor")
            return self._opaque(stale, [self.graph.input], tensor)
        if id(tensor) not in self._values and self._unseen(tensor):
            unseen = Opaque("compiled code", "TorchScript and extensions cannot be recorded")
            return self._opaque(unseen, [self.graph.input], tensor)
        return self._values.get(id(tensor))

    def _unseen(self, tensor: Tensor) -> bool:
        """Whether autograd knows a path from the input to this tensor, though no call made it."""
        if not tensor.grad_fn or id(tensor) in self._frozen or _memory(tensor) in self._own:
            return False
        options = {"retain_graph": True, "allow_unused": True}
        (slope,) = torch.autograd.grad(tensor, self._leaf, torch.ones_like(tensor), **options)
        return slope is not None

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = value
        self._kept.append(tensor)
        self._current.setdefault(_memory(tensor), set()).add(id(tensor))

    def refuse(self, operation: str, reason: str = "") -> None:
        self.refusals.append((self.graph.name, Opaque(operation, reason)))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        spelt = getattr(func, "__name__", repr(func))
        name = (func.__self__.__name__ if spelt == "__get__" else spelt).strip("_")
        given = list(_tensors([args, kwargs]))
        in_place = spelt in _WRITES or kwargs.get("inplace") or spelt[-1] == "_" != spelt[-2]
        target = kwargs.get("out", given[0] if in_place and given else None)
        if reason := self._forbidden(name, args, kwargs, target):
            self.refuse(name, reason)
            if given and name not in _RANDOM:
                return given[0]
        values = {id(t): value for t in given if (value := self.value(t)) is not None}
        if name in _BLIND and not any(id(t) in values for t in given[1:]):
            values = {}

        def traced(tensor: Tensor) -> Value | Tensor:
            return values.get(id(tensor)) or (
                tensor if id(tensor) in self._frozen else tensor.clone()
            )

        # Constants are copied before the call, which may overwrite one.
        with torch.set_grad_enabled(self._differentiable):
            operands = _mapped(traced, (args, kwargs)) if values else None
        if name in ("numpy", "array"):
            args = [args[0].detach(), *args[1:]]
        result = func(*args, **kwargs)
        results = list(_tensors(target if result is None else result))
        self._own |= {_memory(t) for t in results} - {_memory(t) for t in given}
        self._kept += results
        if operands and results:
            made = self._record(name, func, operands[0], operands[1], results)
            if isinstance(target, Tensor) and made[0] is not values.get(id(target)):
                self._current[_memory(target)] = set()
            for tensor, value in zip(results, made, strict=True):
                if value is not None and tensor.numel():
                    self.bind(tensor, value)
        elif operands and name not in _COPIES:
            self.refuse(name, "Python reads a value that depends on the input")
        return result

    def _forbidden(self, name: str, args: Sequence[Any], kwargs: Any, target: Any) -> str:
        """Why a call must not even run, if so."""
        if name in _RANDOM:
            return "it is random"
        if "dropout" in name:
            options = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            return (
                TRAINING if options.get("training", options.get("train")) and options["p"] else ""
            )
        if name == "batch_norm" and kwargs.get("training"):
            return "it takes statistics from the batch: call eval() and keep running statistics"
        if any(_memory(tensor) not in self._own for tensor in _tensors(target)):
            return "it writes to the model's own state"
        return ""

    def _record(
        self, name: str, func: Any, args: Any, kwargs: Any, results: list[Tensor]
    ) -> Sequence[Value | None]:
        """The values of a call's results."""
        spellings = {"axis": "dim", "keepdims": "keepdim"}
        options = {spellings.get(k, k): v for k, v in kwargs.items() if k != "inplace"}
        try:
            made = self._apply(name, func, args, options, results)
            made = made if isinstance(made, list | tuple) else [made]
            if any(v and v.shape != t.shape for v, t in zip(made, results, strict=True)):
                raise Refused("this form of it is not supported")
            return made
        except (Refused, TypeError) as error:
            reason = str(error) if isinstance(error, Refused) else "its options are not supported"
            inputs = list(_leaves([args, kwargs], Value))
            return [self._opaque(Opaque(name, reason), inputs, tensor) for tensor in results]

    def _apply(self, name: str, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> Any:
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        if name in RULES:
            return RULES[name](*args, **kwargs)
        x, dtype = args[0] if args else None, results[0].dtype
        if name in _COPIES or name in _RESHAPES or name == "expand_as" or "dropout" in name:
            if not isinstance(x, Value):
                return None
            if not dtype.is_floating_point or dtype.itemsize < self.graph.dtype.itemsize:
                raise Refused(f"it rounds to {dtype}")
            if name == "view" and any(
                isinstance(a, torch.dtype) for a in [*args, *kwargs.values()]
            ):
                raise Refused("it reinterprets bits")
            if name == "expand_as":
                return x.moved(x.index.expand(results[0].shape))
            return x.moved(x.index.reshape(results[0].shape)) if name in _RESHAPES else x
        if name not in _MOVES:
            raise Refused("")
        if not isinstance(x, Value) or any(_leaves([args[1:], kwargs], Value)):
            raise Refused("its positions depend on the input")
        return [x.moved(index) for index in _tensors(func(x.index.clone(), *args[1:], **kwargs))]

    def _opaque(self, what: Opaque, inputs: list[Value], result: Tensor) -> Value:
        index = self.graph.positions(result.shape)
        return self.graph.emit(what, [x.node for x in inputs], tuple(unbatched(index).shape), index)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _leaves(tree: Any, kind: type) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch, kind)
    elif isinstance(tree, slice):
        yield from _leaves([tree.start, tree.stop, tree.step], kind)


def _tensors(tree: Any) -> Iterator[Tensor]:
    return _leaves(tree, Tensor)


def _mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {key: _mapped(change, branch) for key, branch in tree.items()}
    if isinstance(tree, slice):
        return slice(*_mapped(change, [tree.start, tree.stop, tree.step]))
    if isinstance(tree, list | tuple):
        branches = [_mapped(change, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return tree
