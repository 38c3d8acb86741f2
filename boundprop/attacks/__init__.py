"""Searches for a counterexample, and its replay on the user's own model."""

from boundprop.attacks.annealing import Annealing
from boundprop.attacks.attack import Attack, Objective, batches
from boundprop.attacks.pgd import PGD
from boundprop.attacks.replay import baseline, replay

__all__ = ["PGD", "Annealing", "Attack", "Objective", "baseline", "batches", "replay"]
