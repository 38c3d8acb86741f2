"""Rotation, translation, scale, shear and light, and the planes that enclose them."""

from boundprop.specs.geometry.light import Light
from boundprop.specs.geometry.relaxation import Planes, planes
from boundprop.specs.geometry.transforms import Rotate, Scale, Shear, Translate

__all__ = ["Light", "Planes", "Rotate", "Scale", "Shear", "Translate", "planes"]
