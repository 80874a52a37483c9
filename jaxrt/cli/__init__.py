"""The `jaxrt` command."""

from jaxrt.cli.app import main

__all__ = ["main"]
