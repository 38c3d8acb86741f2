"""Sets of parameters. Layers and attacks know them only through this interface."""

from boundprop.regions.cell import Cell, Product
from boundprop.regions.region import Hyperbox, Region

__all__ = ["Cell", "Hyperbox", "Product", "Region"]
