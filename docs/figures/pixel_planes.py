"""Draw pixel_planes.png: one pixel of a turning ring, between the planes of each relaxation.

It needs matplotlib: python docs/figures/pixel_planes.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import boundprop as bp

ROW, COLUMN, LO, HI = 7, 18, -2.0, 5.0

y, x = torch.meshgrid(torch.arange(28.0), torch.arange(28.0), indexing="ij")
ring = (1.5 - (torch.hypot(x - 12, y - 10) - 6.3).abs()).clamp(0, 1)[None, None]
rotate = bp.Rotate(LO, HI)
angles = torch.linspace(LO, HI, 401, dtype=torch.float64)
pipeline = bp.Spec(ring, None, rotate).pipeline(ring.device)
curve = pipeline.apply(angles[:, None], torch.zeros(401, dtype=torch.long))[:, 0, ROW, COLUMN]

figure, panels = plt.subplots(1, 3, figsize=(8, 2.6), sharey=True, layout="constrained")
for panel, method in zip(panels, ("interval", "closed", "lp"), strict=True):
    planes = bp.planes(ring, rotate, method)
    lower, upper = (
        [plane[0, 0, ROW, COLUMN].item() for plane in ends]
        for ends in zip(planes.at(LO), planes.at(HI), strict=True)
    )
    panel.fill_between([LO, HI], lower, upper, facecolor="#dbe9f6", edgecolor="#2b6cb0")
    panel.plot(angles, curve, color="black")
    panel.set(title=f"{method}: gap {planes.gap[0, 0, ROW, COLUMN]:.3f}", xlabel="angle (degrees)")
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("pixel value")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100, metadata={"Software": None})
