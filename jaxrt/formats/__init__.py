"""Reads and writes checkpoints and saved sessions, one module per format."""

from jaxrt.formats.bulk import read_arrays, read_each
from jaxrt.formats.checkpoint import Checkpoint
from jaxrt.formats.hub import download
from jaxrt.formats.orbax import RUN_WEIGHTS
from jaxrt.formats.orbax_library import orbax_api
from jaxrt.formats.read import open_checkpoint
from jaxrt.formats.state import SavedState, encode_state, read_state, write_state
from jaxrt.formats.write import format_for, write_checkpoint

__all__ = [
    "RUN_WEIGHTS",
    "Checkpoint",
    "SavedState",
    "download",
    "encode_state",
    "format_for",
    "open_checkpoint",
    "orbax_api",
    "read_arrays",
    "read_each",
    "read_state",
    "write_checkpoint",
    "write_state",
]
