"""Runs a bundle from Python, with NumPy alone. Start at `bundle.py`."""

from jaxrt.native.bundle import Bundle, BundleSession, Port, load

__all__ = ["Bundle", "BundleSession", "Port", "load"]
