"""Makes a graph faster and keeps its results. Start with `pipeline.py`, which lists every pass.

The phases are `rewrites/`, `select/`, and lowering in `storage/` and `machine/`. A pass is a function of a
`Rewriter`, and `patterns/` has what several of them look for.
For a bundle, `closing/` then leaves XLA nothing.
"""

from jaxrt.optimize.contract import Optimized, Recipe, Target, UnfitWeightsError
from jaxrt.optimize.pipeline import optimize
from jaxrt.optimize.storage.forms import traits

__all__ = ["Optimized", "Recipe", "Target", "UnfitWeightsError", "optimize", "traits"]
