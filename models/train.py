"""Train networks by their recipes, and write each as NAME.onnx."""

import argparse
from pathlib import Path

import torch
from recipes import RECIPES
from torch import Tensor

import boundprop as bp
from boundprop.training import Standard, export, fit, initialise

HELD_OUT = 1000


def split_cifar(path: Path) -> tuple[list[Tensor], list[Tensor]]:
    """CIFAR-10's training images, as those to train on and those that are held out."""
    data = bp.read_images(path)
    order = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(0))
    return [t[order[HELD_OUT:]] for t in data], [t[order[:HELD_OUT]] for t in data]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help="%(choices)s")
    parser.add_argument("--images", type=Path, required=True, help="the training set")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="for the output")
    args = parser.parse_args()

    for name in args.names:
        recipe, path = RECIPES[name], args.folder / f"{name}.onnx"
        cifar = name.startswith("cifar")
        images, labels = split_cifar(args.images)[0] if cifar else bp.read_images(args.images)
        torch.manual_seed(0)
        model = recipe.architecture().to(args.device, memory_format=torch.channels_last)
        if recipe.narrow_start:
            initialise(model)
        phases = {"plain": (Standard(), recipe.plain_epochs), "main": (recipe.loss, recipe.epochs)}
        history = []
        for phase, (loss, epochs) in phases.items():
            if epochs:
                history += fit(
                    model,
                    images[: recipe.limit],
                    labels[: recipe.limit],
                    loss,
                    epochs=epochs,
                    batch_size=recipe.batch_size,
                    learning_rate=recipe.learning_rate,
                    schedule=recipe.schedule,
                    checkpoint=path.with_suffix(f".{phase}.checkpoint"),
                    progress=True,
                )
        export(model, path, images.shape[1:])
        print(f"{name}: {sum(epoch.seconds for epoch in history) / 60:.1f} minutes", flush=True)


if __name__ == "__main__":
    main()
