"""Runs small operations in one native call, where XLA would pay more for each than it computes."""

from jaxrt.optimize.fuse.fusion import fuse, is_small

__all__ = ["fuse", "is_small"]
