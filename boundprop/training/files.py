"""Checkpoints and exports. Each file appears whole or not at all, and none holds a pickle."""

import io
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from boundprop.errors import FormatError, SpecError
from boundprop.io.atomic import replace_file, writable
from boundprop.training.batch import evaluating

Location = str | os.PathLike[str]
FORMATS = (".onnx", ".safetensors")


def export(model: nn.Module, path: Location, input_shape: Sequence[int] | None = None) -> None:
    """Write a model as it runs in eval mode, in the format that the name ends in.

    Args:
        path: A `.onnx` file, with any batch size, or a `.safetensors` file of the state dict.
        input_shape: One input, with no batch axis. ONNX needs it.
    """
    check_format(path)
    if writable(path).suffix == ".safetensors":
        return replace_file(Path(path), [_packed(model.state_dict(), {})])
    if input_shape is None:
        raise SpecError("an ONNX file needs input_shape, such as (3, 32, 32), with no batch axis")
    sample, data = next(model.parameters()).new_zeros(2, *input_shape), io.BytesIO()
    with evaluating(model), warnings.catch_warnings():
        # torch's other exporter needs one more package, and writes source paths into the file.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            model,
            (sample,),
            data,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=17,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        )
    replace_file(Path(path), [data.getvalue()])


def check_format(path: Location) -> None:
    if Path(path).suffix not in FORMATS:
        raise SpecError(f"{path}: the name of an exported model ends in {' or '.join(FORMATS)}")


def save_checkpoint(
    path: Location, model: nn.Module, optimizer: torch.optim.Optimizer, run: Any, history: Any
) -> None:
    """`run` identifies the training, and `history` is its record so far. Both are JSON."""
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for k, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{k}.{name}": tensor for name, tensor in state.items()}
    notes = {"run": json.dumps(run), "history": json.dumps(history)}
    replace_file(Path(path), [_packed(tensors, notes)])


def resume(path: Location, model: nn.Module, optimizer: torch.optim.Optimizer, run: Any) -> Any:
    """Restore the model and the optimiser from a checkpoint of this `run`, and give its history."""
    try:
        with safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            saved, history = json.loads(notes["run"]), json.loads(notes["history"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError) as error:
        raise FormatError(f"{path} is not a checkpoint that `fit` wrote") from error
    if changed := [name for name in run if saved.get(name) != run[name]]:
        raise SpecError(
            f"{path} belongs to a run that differs in {', '.join(changed)}: "
            "restore that, or name another checkpoint"
        )
    weights, state = {}, optimizer.state_dict()
    for key, tensor in tensors.items():
        owner, name = key.split(".", 1)
        if owner == "model":
            weights[name] = tensor
        else:
            k, name = name.split(".")
            state["state"].setdefault(int(k), {})[name] = tensor
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return history


def _packed(tensors: dict[str, Tensor], notes: dict[str, str]) -> bytes:
    # The format refuses tensors that share memory, as tied weights do.
    apart = {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}
    return save(apart, notes or None)
