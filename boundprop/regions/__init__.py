"""Sets of parameters. Layers and attacks know them only through this interface."""

from boundprop.regions.around import Around
from boundprop.regions.balls import Ball, L1Ball, L2Ball
from boundprop.regions.cell import Cell, Product
from boundprop.regions.planar import Discs, Sectors
from boundprop.regions.region import Hyperbox, Region
from boundprop.regions.shrink import shrunk

__all__ = [
    "Around",
    "Ball",
    "Cell",
    "Discs",
    "Hyperbox",
    "L1Ball",
    "L2Ball",
    "Product",
    "Region",
    "Sectors",
    "shrunk",
]
