"""Perturbations that convolve each channel with a kernel."""

from boundprop.specs.kernels.fixed import Kernel, box_blur, motion_blur, sharpen
from boundprop.specs.kernels.gaussian import GaussianBlur

__all__ = ["GaussianBlur", "Kernel", "box_blur", "motion_blur", "sharpen"]
