"""Branch and bound: one batched frontier, split where a proof fails."""

from boundprop.search.falsifier import Falsifier
from boundprop.search.ledger import Ledger
from boundprop.search.search import Search
from boundprop.search.strategy import Branch, plan

__all__ = ["Branch", "Falsifier", "Ledger", "Search", "plan"]
