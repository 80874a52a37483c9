"""Rewrites that come before the rules: ways of writing a model that hide that it can stream."""

from jaxrt.pulse.idioms.normalize import normalize

__all__ = ["normalize"]
