"""Fits a checkpoint to a model, and a model to a checkpoint."""

from jaxrt.weights.loading import load, match
from jaxrt.weights.report import Report
from jaxrt.weights.saving import save

__all__ = ["Report", "load", "match", "save"]
