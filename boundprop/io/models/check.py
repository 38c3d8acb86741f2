"""Compare an imported network with its source, on fresh inputs.

This guards against a wrong import. It is no part of any proof, and it must not reject a model for
its own rounding, however bad. A worst-case bound on that rounding grows so fast with depth that it
would accept anything, so the tolerance is measured: it is how far the outputs move when every layer
gets random errors of a few roundings of |W| |x| + |b|.
"""

import math

import torch
from torch import Tensor

from boundprop.errors import BoundpropError, ModelError, first_line
from boundprop.layers import Affine
from boundprop.network import Network

SAMPLES = 3
TRIALS = 8


@torch.no_grad()
def check(network: Network) -> None:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(SAMPLES, *network.input_shape, generator=generator, device="cpu")
    inputs[-1] = inputs[-1] * 4 - 2
    inputs = inputs.to(network.dtype)
    try:
        theirs = network.source(inputs).double()
    except BoundpropError:
        raise
    except Exception as error:
        raise ModelError(f"the model fails on a batch of {SAMPLES}: {first_line(error)}") from error
    if theirs.shape != (SAMPLES, network.outputs):
        counts = f"{network.outputs} outputs for one, and {theirs.numel()} for {SAMPLES}"
        raise ModelError(f"the model mixes the samples of a batch: it has {counts}")
    close = 32 * torch.finfo(network.dtype).eps * theirs.abs().amax(1, keepdim=True)
    ours = network.final(network(inputs.to(torch.promote_types(network.dtype, torch.float32))))
    if ((ours - theirs).abs() <= close).all():
        return
    ours = network.final(network(inputs.double()))
    noisy = torch.stack([_noisy(network, inputs.double(), generator) for _ in range(TRIALS)])
    tolerance = close + 4 * (noisy - ours).abs().amax(0)
    # A comparison with NaN is false, so a run that overflows is let through.
    if (wrong := (ours - theirs).abs() > tolerance).any():
        raise ModelError(
            f"the imported network gives {ours[wrong][0]:.6g} where the model gives "
            f"{theirs[wrong][0]:.6g}: the model may mix the samples of a batch, keep state, or "
            "use an operation in a way that the importer misreads"
        )


def _noisy(network: Network, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """The outputs with random errors in each layer, and NaN where the model may overflow."""
    info, values = torch.finfo(network.dtype), [network.stored(inputs)]
    overflows = inputs.new_zeros(len(inputs), dtype=torch.bool)
    for node in network.nodes[1:]:
        assert node.layer is not None
        given = [values[i] for i in node.inputs]
        y = node.layer(*given)
        if isinstance(node.layer, Affine):
            size = node.layer.error(1, *(x.abs() for x in given))
        else:
            size = y.abs() + given[0].abs() + 1
        overflows |= (size > info.max).flatten(1).any(1)
        noise = torch.randn(y.shape, generator=generator, dtype=y.dtype, device="cpu")
        values.append(y + noise * (2 * info.eps * size + info.tiny))
    return network.final(values[-1]).masked_fill(overflows[:, None], math.nan)
