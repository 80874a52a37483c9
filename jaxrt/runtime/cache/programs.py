"""Keeps a program whole, so that a later process neither optimizes nor lowers its graph."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxrt.graph import Graph
from jaxrt.graph.digest import digest
from jaxrt.kernels import loader
from jaxrt.optimize import Target, UnfitWeightsError
from jaxrt.runtime.cache.folder import plans_folder
from jaxrt.runtime.cache.store import Entry, is_open, log
from jaxrt.runtime.cache.torn import mend
from jaxrt.runtime.compile.compiler import Compiled, compile_graph
from jaxrt.runtime.compile.packing import Packing
from jaxrt.runtime.compile.program import Program
from jaxrt.runtime.compile.weights import Weights

_Made = tuple[Compiled, dict[str, jax.Array]]
_UNKEPT = "unkept"
"""The value of an entry whose program cannot be stored or loaded, so that it is not tried at every start."""


@dataclass(frozen=True)
class Blueprint:
    """What a program is made from. `structure` is that of its outputs."""

    graph: Callable[[], Graph]
    structure: Any
    name: str | None = None
    """Stands for the graph in every process, so that it need not be built."""


def program(
    blueprint: Blueprint, shardings: Sequence[Any], packing: Packing, weights: Weights, target: Target
) -> Program:
    """The program from the cache, or else a new one, which is put there."""
    entry, graph = None, None
    if is_open(packing.placement):
        graph = None if blueprint.name else blueprint.graph()
        if name := blueprint.name or (graph and digest(graph)):
            # Recipes check their weights. The traits only give other values the layout that suits them.
            entry = Entry.of("program", name, target, packing.leaves, shardings, weights.traits)

    def compile_(module: str) -> _Made:
        try:
            return compile_graph(graph or blueprint.graph(), shardings, packing, weights, target, module)
        finally:
            if folder := plans_folder():
                mend(folder.parent)

    made = _through(entry, compile_, weights, packing) if entry else None
    return Program(*(made or compile_("turn")), blueprint.structure, shardings, packing)


def _through(
    entry: Entry, compile_: Callable[[str], _Made], weights: Weights, packing: Packing
) -> _Made | None:
    """Reads the entry, or else fills it. `None` leaves the program to JAX's own cache."""
    if (stored := entry.read()) == _UNKEPT:
        return None
    try:
        if stored is not None:
            return _loaded(stored, weights, packing)
    except UnfitWeightsError:
        pass
    except MemoryError:  # It says nothing about the entry.
        raise
    except Exception as error:
        log.info("%s cannot be loaded: %r", entry.path, error)
        entry.write(lambda: _UNKEPT)
        return None
    if not entry.is_writable():
        return None
    # An executable that JAX's own cache gives back is serialized without its code, and would then fail
    # when it runs. Under a new name it is sure to be compiled.
    made = compile_(f"turn_{uuid.uuid4().hex}")
    entry.write(lambda: _stored(made[0]), otherwise=_UNKEPT)
    return made


def _stored(compiled: Compiled) -> Any:
    return replace(compiled, executable=None), serialize(compiled.executable)


def _loaded(stored: Any, weights: Weights, packing: Packing) -> _Made:
    compiled, (code, takes, gives) = stored
    loader.available("machine")  # This makes the kernels known to XLA.
    (device,) = packing.placement.whole.device_set
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(deserialize_and_load, code, takes, gives, device.client, [device])
        arrays = weights.derive(compiled.weights, compiled.recipes)
        return replace(compiled, executable=loading.result()), arrays
