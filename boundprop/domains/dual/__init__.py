"""Lagrangian bounds: optimised slopes (alpha-CROWN) and multipliers for splits (beta-CROWN).

An optimiser in plain floating point proposes one multiplier for each unstable neuron. Whatever it
proposes, `certify` turns it into a sound bound, so nothing else here accounts for rounding.
"""

from boundprop.domains.dual.ascent import Dual, Lagrangian, Solution
from boundprop.domains.dual.certificate import certify
from boundprop.domains.dual.core import Core, Objective

__all__ = ["Core", "Dual", "Lagrangian", "Objective", "Solution", "certify"]
