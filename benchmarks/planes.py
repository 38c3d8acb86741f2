"""Our planes beside DeepG's own, for the first MNIST test image under Rotate(-1, 1).

python benchmarks/planes.py --data DIR
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import boundprop as bp

TARGET_GAP, TARGET_SECONDS = 0.00547, 0.1
CONVERGENCE = [(2, 1e-2), (8, 1e-3), (32, 1e-4), (128, 1e-5), (512, 1e-6), (2048, 1e-7)]


def measure(image: np.ndarray, label: str, **options: Any) -> tuple[float, float]:
    """Print and return the mean gap, and the median time of five calls after a warm-up."""
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        planes = bp.planes(image, bp.Rotate(-1, 1), **options)
        seconds.append(time.perf_counter() - start)
    gap, median = planes.gap.mean().item(), statistics.median(seconds[1:])
    print(f"| {label} | {gap:.6f} | {median:.3f} |")
    return gap, median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds images/ and deepg-planes/")
    data = parser.parse_args().data
    image = np.load(data / "images/mnist_test.npz")["images"][:1] / 255
    theirs = np.genfromtxt(data / "deepg-planes/mnist0_rotate_1deg.csv", delimiter=",", names=True)

    print("| Planes | Mean gap | Seconds |\n|---|---|---|")
    # The range is centred on 0, so the mean gap is that of the biases.
    print(f"| DeepG's own | {np.mean(theirs['upper_bias'] - theirs['lower_bias']):.6f} | |")
    measure(image, "interval", method="interval")
    measure(image, "closed", method="closed")
    gap, seconds = measure(image, "lp, by default")
    for samples, tolerance in CONVERGENCE:
        label = f"lp, {samples} samples, tolerance {tolerance:g}"
        measure(image, label, samples=samples, tolerance=tolerance)
    verdict = "met" if gap <= TARGET_GAP and seconds < TARGET_SECONDS else "missed"
    print(f"\nTarget, a gap of at most {TARGET_GAP} in under {TARGET_SECONDS} s: {verdict}")


if __name__ == "__main__":
    main()
