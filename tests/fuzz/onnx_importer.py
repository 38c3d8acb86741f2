"""Fuzz the ONNX importer with Atheris: any file either imports or gets a BoundpropError.

    pip install atheris
    python tests/fuzz/onnx_importer.py -max_total_time=120

Half of the mutations edit bytes. The others edit a field, so that the file still parses.
"""

import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import onnx
import onnxruntime  # noqa: F401  (loaded first, so that it is not instrumented)
import torch  # noqa: F401
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["boundprop"]):
    import boundprop as bp
    from boundprop.io.models import onnx_graph

NUMBERS = [-(2**63), -5, -2, -1, 0, 0, 1, 1, 2, 3, 4, 7, 40, 2**31, 2**63 - 1]


def edit(model, rng):
    """Change one operator, wire, attribute, axis or integer tensor."""
    graph = model.graph
    node = rng.choice(graph.node)
    match rng.randrange(6):
        case 0:
            node.op_type = rng.choice(sorted(onnx_graph.OPERATORS))
        case 1:
            names = ["", "x", *(tensor.name for tensor in graph.initializer)]
            node.input[:] = rng.choices(names, k=rng.randrange(4))
        case 2:
            attribute = rng.choice(node.attribute)
            if attribute.ints:
                attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
            attribute.i = attribute.f = rng.choice(NUMBERS)
        case 3:
            name = rng.choice(["axis", "ceil_mode", "group", "pads", "dilations", "axes", "perm"])
            few = [rng.randrange(3) for _ in range(4 if name in ("pads", "perm") else 2)]
            value = few[0] if name in ("axis", "ceil_mode", "group") else few
            node.attribute.append(onnx.helper.make_attribute(name, value))
        case 4:
            rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = rng.choice(NUMBERS)
        case 5:
            tensor = rng.choice(graph.initializer)
            values = np.frombuffer(tensor.raw_data, np.int64).copy()
            values[rng.randrange(len(values))] = rng.choice(NUMBERS)
            tensor.raw_data = values.tobytes()


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    if rng.random() < 0.5:
        with suppress(DecodeError, IndexError, ValueError, TypeError):
            model = onnx.load_model_from_string(data)
            edit(model, rng)
            return model.SerializeToString()[:max_size]
    return atheris.Mutate(data, max_size)


def main(folder):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from test_import_onnx import GRAPHS

    def load(data):
        (folder / "model.onnx").write_bytes(data)
        with suppress(bp.BoundpropError):
            bp.load(folder / "model.onnx")

    (folder / "corpus").mkdir()
    for name, model in GRAPHS.items():
        (folder / "corpus" / name).write_bytes(model.SerializeToString())
    atheris.Setup([*sys.argv, str(folder / "corpus")], load, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
