"""Make networks that verify: losses for your own loop, and one loop of ours."""

from boundprop.training.files import export
from boundprop.training.loop import Epoch, fit
from boundprop.training.losses import Adversarial, Augmented, Certified, Loss, Standard
from boundprop.training.warm_up import Schedule, initialise

__all__ = [
    "Adversarial",
    "Augmented",
    "Certified",
    "Epoch",
    "Loss",
    "Schedule",
    "Standard",
    "export",
    "fit",
    "initialise",
]
