"""One question, put to `verify` through the API or the command line, from ONNX or a module.

Both run in this process, and `startup` has what a new one costs. The API's time starts from a
loaded network. The command's includes loading it, reading the images and writing the results.
"""

import io
import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Data
from meters import race, timed
from suites import Row, every, suite
from torch import Tensor, nn

import boundprop as bp
from boundprop import cli

# The command line takes a module by the name under which it can be imported.
MODULE: nn.Module | None = None


@dataclass(frozen=True)
class Question:
    """A model, a specification file or a function that makes the set, and `verify`'s options."""

    model: Path | nn.Module
    spec: Any
    options: dict[str, Any]

    def api(self, images: Tensor, labels: Tensor) -> tuple[list[Row], float]:
        """A record for each image, and the seconds for all."""
        net = bp.load(self.model, images.shape[1:])
        read = partial(bp.read_spec, self.spec) if isinstance(self.spec, Path) else self.spec
        results, seconds = timed(lambda: bp.verify(net, read(images, labels), **self.options))
        return [vars(result) for result in results], seconds

    def command(self, images: Tensor, labels: Tensor) -> tuple[list[Row], float]:
        with tempfile.TemporaryDirectory() as name:
            output, complaints = Path(name, "results.jsonl"), io.StringIO()
            words = [*self.words(images, labels, Path(name)), f"--output={output}"]
            with redirect_stdout(io.StringIO()), redirect_stderr(complaints):
                code, seconds = timed(lambda: cli.main(words))
            if code == cli.ERROR:
                raise RuntimeError(complaints.getvalue())
            return [json.loads(line) for line in output.read_text().splitlines()], seconds

    def words(self, images: Tensor, labels: Tensor, folder: Path) -> list[str]:
        """The command's arguments, with the images saved in a folder."""
        global MODULE
        network = self.model
        if isinstance(network, nn.Module):
            MODULE, network = network, f"{__name__}:MODULE"
        np.savez(folder / "images.npz", images=images.cpu(), labels=labels.cpu())
        given = {"network": network, "images": folder / "images.npz", "device": images.device}
        flags = (
            f"--no-{key}" if value is False else f"--{key}={value}"
            for key, value in (given | self.options).items()
        )
        return ["verify", str(self.spec), "--quiet", *flags]


@suite(every(command=("--help", "verify")))
def startup(data: Data, command: str) -> Row:
    """The command line in a new process: its help, and one image of `mnist_cgt_rotate`."""
    network, spec = "mnist_cgt_rotate", Path(__file__).parents[1] / "specs/deepg/mnist-rotate.toml"
    with tempfile.TemporaryDirectory() as name:
        question = Question(data.path(network), spec, data.options())
        words = question.words(*data.images(network, 1), Path(name))
        line = [sys.executable, "-m", "boundprop", *(words if command == "verify" else [command])]
        return {"ms": 1000 * race([partial(subprocess.check_output, line)], data.repeats)[0]}
