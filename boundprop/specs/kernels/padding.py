"""What a kernel reads beyond the edge of the image."""

from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.specs import checks

PADDINGS = ("circular", "zeros", "replicate")
LARGEST = 257  # taps along one side


def check_side(name: str, side: Any) -> None:
    checks.whole(name, side, 1)
    if side % 2 == 0 or side > LARGEST:
        raise SpecError(f"{name} must be odd, to have a centre, and at most {LARGEST}, not {side}")


def sources(length: int, reach: int, padding: str, device: torch.device) -> Tensor:
    """The pixel at each position from -reach to length + reach - 1. Zeros lie out of range."""
    positions = torch.arange(-reach, length + reach, device=device)
    if padding == "circular":
        return positions % length
    return positions.clamp(0, length - 1) if padding == "replicate" else positions
