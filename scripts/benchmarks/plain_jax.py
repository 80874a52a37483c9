"""What a careful user writes with JAX alone: the peers that are not native runtimes."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .peers import Call


def jitted(model: nnx.Module) -> Callable[..., np.ndarray]:
    """A stateless model under `jax.jit`. Its leaves are flattened once, and stay on the device."""
    graph, state = nnx.split(model, graph=True)
    leaves, tree = jax.tree.flatten(state)
    call = jax.jit(lambda leaves, *inputs: nnx.merge(graph, tree.unflatten(leaves))(*inputs))
    return lambda *inputs: np.asarray(call(leaves, *inputs))


def nnx_jit(step: Callable[..., jax.Array], objects: tuple[Any, ...]) -> Callable[..., np.ndarray]:
    call = nnx.jit(step)
    return lambda *inputs: np.asarray(call(*objects, *inputs))


def nnx_jit_partial(step: Callable[..., jax.Array], objects: tuple[Any, ...]) -> Callable[..., np.ndarray]:
    call = nnx.jit_partial(step, *objects, graph=False)
    return lambda *inputs: np.asarray(call(*inputs))


def split_jit(
    step: Callable[..., jax.Array], objects: tuple[Any, ...], written: Any = ...
) -> Callable[..., np.ndarray]:
    """Splits the objects once. Only the variables that `written` selects are donated and returned."""
    graph, state, weights = nnx.split(objects, written, ..., graph=True)
    (leaves, tree), (fixed, fixed_tree) = jax.tree.flatten(state), jax.tree.flatten(weights)

    @functools.partial(jax.jit, donate_argnums=0)
    def pure(leaves: list[jax.Array], fixed: list[jax.Array], *inputs: jax.Array) -> Any:
        merged = nnx.merge(graph, tree.unflatten(leaves), fixed_tree.unflatten(fixed), copy=True)
        output = step(*merged, *inputs)
        return jax.tree.leaves(nnx.state(merged, written)), output

    def call(*inputs: np.ndarray) -> np.ndarray:
        nonlocal leaves
        leaves, output = pure(leaves, fixed, *inputs)
        return np.asarray(output)

    return call


def carried(step: Callable[[Any, jax.Array], tuple[Any, jax.Array]], start: Any) -> Call:
    """A function `(state, x) -> (state, y)` under `jax.jit`, with its state kept on the device."""
    jitted_step, state = jax.jit(step), jax.device_put(start)

    def call(x: np.ndarray) -> np.ndarray:
        nonlocal state
        state, output = jitted_step(state, x)
        return np.asarray(output)

    return call


def tcn_streams(layers: Sequence[tuple[np.ndarray, np.ndarray, int]], count: int) -> list[Call]:
    """Hand-streamed TCNs that share one program: weights embedded, a donated history for each layer."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(histories: list[jax.Array], frame: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        x, kept = frame[0], []
        for (kernel, bias, dilation), history in zip(layers, histories, strict=True):
            window = jnp.concatenate([history, x])
            kept.append(window[1:])
            x = x + jax.nn.relu(window[::dilation].ravel() @ kernel.reshape(-1, len(bias)) + bias)[None]
        return kept, x[None]

    def stream() -> Call:
        histories = [jnp.zeros(((len(kernel) - 1) * d, kernel.shape[1])) for kernel, _, d in layers]

        def push(frame: np.ndarray) -> np.ndarray:
            nonlocal histories
            histories, output = step(histories, frame)
            return np.asarray(output)

        return push

    return [stream() for _ in range(count)]


class CachedLlama:
    """A Llama with a hand-written, donated KV cache. Weights are float32, which XLA multiplies fastest."""

    def __init__(self, config: dict[str, Any], stored: Mapping[str, jax.Array], capacity: int) -> None:
        self._weights = {
            name.removeprefix("model.").removesuffix(".weight"): array.astype(jnp.float32)
            for name, array in stored.items()
        }
        shape = (
            config["num_key_value_heads"],
            capacity,
            config["hidden_size"] // config["num_attention_heads"],
        )
        self._caches = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["num_hidden_layers"])]
        self._step = jax.jit(functools.partial(_llama_step, config), donate_argnums=1)
        self._length = 0

    @classmethod
    def published(cls, folder: Path, capacity: int) -> "CachedLlama":
        from safetensors.flax import load_file

        config = json.loads((folder / "config.json").read_text())
        return cls(config, load_file(folder / "model.safetensors"), capacity)

    def push(self, ids: np.ndarray) -> np.ndarray:
        self._caches, logits = self._step(self._weights, self._caches, ids[0], self._length)
        self._length += ids.size
        return np.asarray(logits)

    def truncate(self, length: int) -> None:
        self._length = length


def _llama_step(
    config: dict[str, Any], weights: dict[str, jax.Array], caches: list[Any], ids: jax.Array, start: jax.Array
) -> tuple[list[Any], jax.Array]:
    groups, capacity, width = caches[0][0].shape
    positions = start + jnp.arange(len(ids))
    angles = positions[:, None] * config["rope_theta"] ** -(np.arange(0, width, 2) / width)[None]
    cos, sin = jnp.cos(angles)[None, None], jnp.sin(angles)[None, None]
    visible = (jnp.arange(capacity)[None] <= positions[:, None])[None, None]

    def norm(x: jax.Array, name: str) -> jax.Array:
        return (
            x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name][None]
        )

    def linear(x: jax.Array, name: str) -> jax.Array:
        return jnp.einsum("ti,oi->to", x, weights[name])

    def heads(x: jax.Array, name: str) -> jax.Array:
        return linear(x, name).reshape(len(ids), groups, -1, width).transpose(1, 2, 0, 3)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x, updated = weights["embed_tokens"][ids], []
    for index, (keys, values) in enumerate(caches):
        layer = f"layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        keys = jax.lax.dynamic_update_slice_in_dim(keys, rotate(k)[:, 0], start, 1)
        values = jax.lax.dynamic_update_slice_in_dim(values, v[:, 0], start, 1)
        updated.append((keys, values))
        scores = jnp.einsum("ghtd,gsd->ghts", rotate(q), keys) / width**0.5
        mixed = jnp.einsum("ghts,gsd->tghd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), values)
        x += linear(mixed.reshape(x.shape), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gated = jax.nn.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x += linear(gated, f"{layer}.mlp.down_proj")
    return updated, linear(norm(x[-1:], "norm"), "embed_tokens")[0]
