"""Perturbations of an image's spectrum."""

from boundprop.specs.frequency.bands import bandpass, highpass, lowpass
from boundprop.specs.frequency.fields import Cosine, Fourier

__all__ = ["Cosine", "Fourier", "bandpass", "highpass", "lowpass"]
