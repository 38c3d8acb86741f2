"""Perturbations of an image's spectrum."""

from boundprop.specs.frequency.bands import bandpass, highpass, lowpass
from boundprop.specs.frequency.fields import Cosine, Fourier
from boundprop.specs.frequency.filter import Filter
from boundprop.specs.frequency.mix import AmplitudeMix
from boundprop.specs.frequency.sectors import polar_box

__all__ = [
    "AmplitudeMix",
    "Cosine",
    "Filter",
    "Fourier",
    "bandpass",
    "highpass",
    "lowpass",
    "polar_box",
]
