"""What gathers and scatters share: reading the columns of their indices."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrt.pulse.constants import fixed
from jaxrt.pulse.signal import Refusal, Signal
from jaxrt.pulse.site import Site


def columns(site: Site, indices: Signal | Refusal) -> list[Signal | Refusal]:
    """What is known of each column of the operation's indices, its second input."""
    builder, value = site.builder, site.operation.inputs[1]
    width, producer = value.shape[-1], builder.producers.get(value)
    if (
        width > 1
        and producer
        and producer.kind == "concatenate"
        and producer.params["dimension"] == value.ndim - 1
    ):
        return [builder.read(part) for part in producer.inputs for _ in range(part.shape[-1])]
    data = builder.prover.data(indices) if width > 1 and isinstance(indices, Signal) else None
    return [indices] * width if data is None else [fixed(data[..., c], data.dtype) for c in range(width)]


def with_column(indices: Any, column: int, values: Any) -> Any:
    """The indices with other values in one column."""
    values = jnp.broadcast_to(jnp.asarray(values, indices.dtype), indices.shape[:-1])[..., None]
    if indices.shape[-1] == 1:
        return values
    chosen = np.broadcast_to(
        np.arange(indices.shape[-1]) == column, (*[1] * (indices.ndim - 1), indices.shape[-1])
    )
    return jnp.where(chosen, values, indices)
