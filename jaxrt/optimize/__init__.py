"""Passes that make a graph faster and keep its results."""

from jaxrt.optimize.contract import Optimized, Recipe, Target, UnfitWeightsError
from jaxrt.optimize.pipeline import optimize
from jaxrt.optimize.storage import traits

__all__ = ["Optimized", "Recipe", "Target", "UnfitWeightsError", "optimize", "traits"]
