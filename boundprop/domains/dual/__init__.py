"""Lagrangian bounds: optimised slopes (alpha-CROWN) and multipliers for splits (beta-CROWN).

An optimiser in plain floating point proposes one multiplier for each unstable neuron. Whatever it
proposes, `certify` turns it into a sound bound, so the optimiser leaves out rounding.
"""

from boundprop.domains.dual.ascent import Solution, ascend
from boundprop.domains.dual.certificate import certify
from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.lagrangian import Proposal

__all__ = ["Core", "Objective", "Proposal", "Solution", "ascend", "certify"]
