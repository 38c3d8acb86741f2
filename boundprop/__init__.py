"""Prove that an image model withstands light, blur, style and camera motion.

Names load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "errors": "BoundpropError FormatError ModelError SpecError UnsupportedError",
    "results": "Counterexample Ranges Result Results Status",
    "network": "Network",
    "verifier": "attack verify",
    "search": "Branch",
    "domains": "Crown DeepPoly Domain Forward Interval",
    "bounding": "Bounds bounds",
    "attacks": "Annealing Attack PGD",
    "io.models": "load",
    "io.example": "example",
    "io.images": "read_images",
    "io.spec_file": "read_spec",
    "radii": "Radius Spectrum certified_radius certified_spectrum",
    "reports.page": "write_report",
    "reports.figures": "plot_accuracy plot_counterexample plot_counts plot_ranges plot_samples "
    "plot_spectrum",
    "specs.growth": "grown",
    "io.vnnlib": "read_vnnlib",
    "io.vnnlib.export": "Exported export_vnnlib",
    "reference": "Minima minima",
    "layers": "PiecewiseLinear Smooth",
    "specs.spec": "Spec",
    "specs.geometry": "Light Planes Rotate Scale Shear Translate planes",
    "specs.perturbation": "Perturbation",
    "specs.properties": "Linear Property Target TopK Within",
    "specs.pixel": "Box Linf",
    "specs.balls": "L1 L2",
    "specs.frequency": "AmplitudeMix Cosine Filter Fourier bandpass highpass lowpass polar_box",
    "specs.kernels": "GaussianBlur Kernel box_blur motion_blur sharpen",
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'boundprop' has no attribute {name!r}")
    return getattr(import_module(f"boundprop.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
