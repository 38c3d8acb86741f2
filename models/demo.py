"""Remake the demo's network and images in boundprop/data/, from the Fashion-MNIST files."""

import argparse
from pathlib import Path

import numpy as np
import torch
from architectures import fashion_small

import boundprop as bp
from boundprop.io.example import FOLDER
from boundprop.io.images import read_images
from boundprop.training import Augmented, Certified, Schedule, Standard, export, fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the four IDX files")
    folder = parser.parse_args().folder

    torch.manual_seed(0)
    model = fashion_small()
    light = Certified(bp.Fourier(bp.lowpass(2), pixel_eps=12 / 255, norm="box"))
    fit(
        model,
        *read_images(folder / "train-images-idx3-ubyte.gz"),
        Augmented(bp.Rotate(-12, 12), then=0.9 * Standard() + 0.1 * light),
        epochs=5,
        learning_rate=3e-3,
        schedule=Schedule(0.05, 0.5),
        progress=True,
    )
    export(model, FOLDER / "fashion.onnx", (1, 28, 28))

    images, labels = read_images(folder / "t10k-images-idx3-ubyte.gz")
    pixels = (images[:100] * 255).round().byte()
    np.savez_compressed(FOLDER / "fashion_test.npz", images=pixels, labels=labels[:100])
    accuracy = (model(images).argmax(1) == labels).double().mean()
    print(f"{accuracy:.2%} of {len(images):,} test images are classified correctly")


if __name__ == "__main__":
    main()
