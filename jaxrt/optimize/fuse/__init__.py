"""Runs small operations in one native call, where XLA would pay more for each than it computes."""

from jaxrt.optimize.fuse.fusion import fuse, is_fusable, is_small
from jaxrt.optimize.fuse.rules import MOST_ELEMENTS

__all__ = ["MOST_ELEMENTS", "fuse", "is_fusable", "is_small"]
