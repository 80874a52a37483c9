"""Tensors and their descriptions."""

from jaxrt.tensor.dtypes import SrcDtype
from jaxrt.tensor.raw import RawTensor

__all__ = ["RawTensor", "SrcDtype"]
