"""Remake the demo's network and images in boundprop/data/, from the Fashion-MNIST files."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from architectures import fashion_small

import boundprop as bp
from boundprop.training import Augmented, Schedule, export, fit

DATA = Path(__file__).parents[1] / "boundprop" / "data"


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return pixels.copy(), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the four IDX files")
    folder = parser.parse_args().folder

    torch.manual_seed(0)
    model, loss = fashion_small(), Augmented(bp.Rotate(-12, 12))
    options = {"epochs": 8, "learning_rate": 2e-3, "schedule": Schedule(0, 0), "progress": True}
    fit(model, *read(folder, "train"), loss, **options)
    export(model, DATA / "fashion.onnx", (1, 28, 28))

    images, labels = read(folder, "t10k")
    np.savez_compressed(DATA / "fashion_test.npz", images=images[:100], labels=labels[:100])
    correct = model(torch.from_numpy(images) / 255).argmax(1).numpy() == labels
    print(f"{correct.mean():.2%} of {len(labels):,} test images are classified correctly")


if __name__ == "__main__":
    main()
