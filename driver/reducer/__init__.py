"""`reduce`: shrinking a vendor's failure to the nodes that cause it."""

from .reduction import Reduction, reduce

__all__ = ["Reduction", "reduce"]
