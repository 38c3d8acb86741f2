"""Specifications: perturbations of the input, and properties of the output."""
