"""Fold each `Scale` into a neighbouring `Conv`, `Dense` or `Scale`, to save a pass over the data.

    f (W x + b) + s  =  (f W) x + (f b + s)        W (f x + s) + b  =  (W f) x + (W s + b)

No sum enters the new W, so |W| loses nothing to cancellation. The sums in the new bias are made in
float64, and their magnitudes go into `bias_size`. `terms` grows by the roundings of the `Scale`, so
that the layer's rounding bound still covers a model that runs the two apart. That would fail if the
value between them overflowed or underflowed, so only a few moderate factors fold.
"""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from boundprop.layers import Conv, Reshape, Scale, Shape, Weighted
from boundprop.network import Node

MODERATE = 2.0**20
MOST_SCALES = 4


def fold(nodes: dict[int, Node]) -> dict[int, Node]:
    """The same function in fewer nodes. Keys are positions, in order."""
    nodes, scales = dict(nodes), Counter[int]()
    uses = Counter(i for node in nodes.values() for i in node.inputs)
    for k, node in list(nodes.items()):
        if not isinstance(node.layer, Weighted):
            continue
        reader, (j,) = k, node.inputs
        if isinstance(nodes[j].layer, Reshape) and len(nodes[j].shape) == 1 and uses[j] == 1:
            reader, (j,) = j, nodes[j].inputs
        first = nodes[j].layer
        if not isinstance(first, Weighted) or uses[j] > 1 or scales[j] >= MOST_SCALES:
            continue
        if isinstance(node.layer, Scale):
            layer = _scale_after(first, node.layer) if reader == k else None
        elif isinstance(first, Scale):
            layer = _scale_before(first, node.layer, nodes[j].shape, flattened=reader != k)
        else:
            continue
        if layer is not None:
            nodes[k], scales[k] = replace(node, layer=layer), scales[j] + 1
            nodes[reader] = replace(nodes[reader], inputs=nodes.pop(j).inputs)
    return nodes


def _scale_after(layer: Weighted, scale: Scale) -> Weighted | None:
    factor, weight = scale.weight.value, layer.weight.value
    if not factor.requires_grad and bool((factor == 1).all()):
        if layer.bias is None and scale.bias is not None and scale.bias_size is scale.bias:
            return _rebuilt(layer, scale, weight, scale.bias.value, None, roundings=0)
    elif isinstance(layer, Scale):
        if not (_moderate(factor) and _moderate(weight)):
            return None
        weight = weight.double() * factor.double()
    elif _moderate(factor) and _along_last_axis(factor):
        weight = weight.double() * factor.double().reshape(-1, *[1] * (weight.ndim - 1))
    else:
        return None
    if layer.bias is None and scale.bias is None:
        return _rebuilt(layer, scale, weight, None, None, roundings=1)
    (bias, size), (shift, shift_size), factor = _bias(layer), _bias(scale), factor.double()
    return _rebuilt(
        layer, scale, weight, factor * bias + shift, factor.abs() * size + shift_size, 2
    )


def _scale_before(scale: Scale, layer: Weighted, shape: Shape, flattened: bool) -> Weighted | None:
    def as_input(constant: Tensor) -> Tensor:
        return constant.expand(shape).reshape(1, *([-1] if flattened else shape))

    factor, weight = scale.weight.value.double(), layer.weight.value.double()
    if not (_moderate(factor) and weight.abs().max() <= MODERATE):
        return None
    if not (flattened or _along_last_axis(factor)):
        return None
    groups = layer.groups if isinstance(layer, Conv) else 1
    columns = as_input(factor).reshape(-1, groups, 1, weight.shape[1])[0]
    columns = columns.reshape(*columns.shape, *[1] * (weight.ndim - 2))
    scaled = (weight.unflatten(0, (groups, -1)) * columns).flatten(0, 1)
    if layer.bias is None and scale.bias is None:
        return _rebuilt(layer, scale, scaled, None, None, roundings=1)
    (bias, size), (shift, shift_size) = _bias(layer), _bias(scale)
    moved = layer.product(as_input(shift), weight)[0]
    moved_size = layer.product(as_input(shift_size), weight.abs())[0]
    padded = isinstance(layer, Conv) and any(layer.padding)
    if scale.bias is None or (_along_last_axis(shift) and not padded):
        moved, moved_size = (t.reshape(-1, len(weight))[0] for t in (moved, moved_size))
    return _rebuilt(layer, scale, scaled, bias + moved, size + moved_size, layer.terms + 1)


def _moderate(factor: Tensor) -> bool:
    size = factor.detach().double().abs()
    return bool(((size == 0) | ((size >= 1 / MODERATE) & (size <= MODERATE))).all())


def _along_last_axis(constant: Tensor) -> bool:
    return constant.numel() == torch.atleast_1d(constant).shape[-1]


def _bias(layer: Weighted) -> tuple[Tensor, Tensor]:
    """The bias and its size, in float64."""
    if layer.bias is None or layer.bias_size is None:
        zero = layer.weight.value.new_zeros((), dtype=torch.float64)
        return zero, zero
    return layer.bias.value.double(), layer.bias_size.value.double().abs()


def _rebuilt(
    layer: Weighted,
    scale: Scale,
    weight: Tensor,
    bias: Tensor | None,
    size: Tensor | None,
    roundings: int,
) -> Weighted:
    """A layer of the same kind with `scale` in it, which took `roundings` more in float64."""
    geometry = (
        ("size", "stride", "padding", "dilation", "groups") if isinstance(layer, Conv) else ()
    )
    folded = layer.folded + scale.folded + roundings
    new = type(layer)(weight, bias, size, folded, **{k: getattr(layer, k) for k in geometry})
    new.terms = layer.terms + scale.terms + scale.folded + 1
    return new
