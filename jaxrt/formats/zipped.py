"""Tells the formats that are zip files apart, by their members."""

from jaxrt.errors import CheckpointError
from jaxrt.formats import keras, npy, pytorch
from jaxrt.formats.archive import Archive
from jaxrt.formats.checkpoint import Contents
from jaxrt.formats.span import Span


def read(span: Span) -> Contents:
    archive = Archive(span)
    for reader, wanted in ((pytorch.read_archive, pytorch.PICKLE), (keras.read_archive, keras.WEIGHTS)):
        if found := [name for name in archive.members if name.rpartition("/")[2] == wanted]:
            return reader(archive, min(found, key=len))
    contents = npy.read_npz(archive)
    if (
        archive.members
        and not contents.tensors
        and not any(name.endswith(".npy") for name in archive.members)
    ):
        held = ", ".join(list(archive.members)[:10])
        raise CheckpointError(f"it is a zip file, but no PyTorch, npz or Keras one. It holds {held}.")
    return contents
