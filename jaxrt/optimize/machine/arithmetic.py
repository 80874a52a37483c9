"""Rules for elementwise operations."""

from collections.abc import Callable

import numpy as np
from jax import lax

from jaxrt.graph import Operation
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.rules import MOST_COPIED, MOST_ELEMENTS, fits, rule, wrapped
from jaxrt.optimize.machine.tensors import Chosen, Operand, pieces

_ARITHMETIC = ("add", "sub", "mul", "neg", "eq", "ne")
_SIGNED = ("div", "max", "min", "abs", "sign", "lt", "le")
_FUNCTIONS = ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc")
_SERIAL = ("sin", "cos", "atan2")
_BITWISE = {"and": "integers.both", "or": "integers.either", "xor": "integers.differ"}

OPCODES = {
    "f": {
        k: f"floats.{k}"
        for k in (*_ARITHMETIC, *_SIGNED, *_FUNCTIONS, *_SERIAL, "is_finite", "floor", "ceil")
    },
    "i": {k: f"integers.{k}" for k in (*_ARITHMETIC, *_SIGNED, "rem")} | _BITWISE,
    "u": {k: f"integers.{k}" for k in _ARITHMETIC} | _BITWISE,
    "b": {k: f"integers.{k}" for k in ("eq", "ne", "lt", "le", "max", "min")} | _BITWISE,
}
"""For each kind of dtype, the instruction that stands for a primitive."""

_ALIASES = {"gt": "lt", "ge": "le", "add_any": "add"}
_MOST_SERIAL = 256
"""The limit for instructions that take one element at a time."""
_MOST_PIECES = 16
"""A chain of choices that are only described could double in length at each link."""


def _opcode(operation: Operation) -> str | None:
    return OPCODES[operation.inputs[0].dtype.kind].get(_ALIASES.get(operation.kind, operation.kind))


def _has_opcode(operation: Operation) -> bool:
    opcode, (out,) = _opcode(operation), operation.outputs
    dtypes = {value.dtype for value in operation.inputs}
    if opcode is None or len(dtypes) > 1 or out.dtype not in (*dtypes, np.dtype(bool)):
        return False
    slow = operation.kind in _SERIAL or opcode in ("integers.div", "integers.rem")
    slow |= operation.kind in ("erf", "erfc") and out.dtype == np.float64
    return fits([out], _MOST_SERIAL) if slow else fits([out])


def _has_dtype(*kinds: str) -> Callable[[Operation], bool]:
    return lambda operation: fits(operation.outputs) and operation.inputs[0].dtype.kind in kinds


@rule(*OPCODES["f"] | OPCODES["i"] | _ALIASES, accepts=_has_opcode, gain=1)
def _direct(emitter: Emitter, operation: Operation, *inputs: Operand) -> Operand:
    opcode = _opcode(operation)
    assert opcode is not None
    return emitter.map(opcode, *(inputs[::-1] if operation.kind in ("gt", "ge") else inputs))


@rule("not", gain=1)
def _not(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    ones = 1 if operation.outputs[0].dtype == bool else -1
    return emitter.map("integers.differ", x, emitter.constant(ones, np.int32))


@rule("round", gain=1)
def _round(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    even = operation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return emitter.map("floats.round_even" if even else "floats.round_away", x)


@rule("clamp", accepts=_has_dtype("f", "i"), gain=1)
def _clamp(emitter: Emitter, operation: Operation, low: Operand, x: Operand, high: Operand) -> Operand:
    opcodes = OPCODES[operation.outputs[0].dtype.kind]
    return emitter.map(opcodes["min"], emitter.map(opcodes["max"], x, low), high)


@rule("square", "integer_pow", accepts=_has_dtype("f", "i", "u"), gain=1)
def _power(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    (out,), exponent = operation.outputs, operation.params.get("y", 2)
    one, opcodes = emitter.constant(1, out.dtype), OPCODES[out.dtype.kind]
    if exponent == 0:
        return one.broadcast(out.shape)
    power = x
    for bit in f"{abs(exponent):b}"[1:]:
        power = emitter.map(opcodes["mul"], power, power)
        power = emitter.map(opcodes["mul"], power, x) if bit == "1" else power
    return power if exponent > 0 else emitter.map(opcodes["div"], one, power)


@rule("one_minus_square", accepts=_has_dtype("f"), gain=1)
def _one_minus_square(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    one = emitter.constant(1, np.float32)
    return emitter.map("floats.mul", emitter.map("floats.add", one, x), emitter.map("floats.sub", one, x))


def _is_real_power(operation: Operation) -> bool:
    base, exponent = (value.dtype.kind for value in operation.inputs)
    return base == "f" and exponent in "fi" and fits(operation.outputs, _MOST_SERIAL)


@rule("pow", accepts=_is_real_power, gain=1)
def _real_power(emitter: Emitter, operation: Operation, base: Operand, exponent: Operand) -> Operand:
    if operation.inputs[1].dtype.kind == "i":
        exponent = emitter.map("integers.to_float", exponent)
    return emitter.map("floats.pow", base, exponent)


def _is_selectable(operation: Operation) -> bool:
    # A pool chooses between all of a lane's new state and its old state.
    which, *cases = operation.inputs
    return len(cases) == 2 and which.dtype == bool and fits(operation.outputs, MOST_COPIED)


@rule("select_n", accepts=_is_selectable, gain=1)
def _select(emitter: Emitter, operation: Operation, which: Operand, zero: Operand, other: Operand) -> Operand:
    which = emitter.view(which)
    if not which.varying and pieces(zero) + pieces(other) <= _MOST_PIECES:
        return Chosen(which, (zero, other), zero.shape)
    return emitter.map("select", which, zero, other)


def _is_convertible(operation: Operation) -> bool:
    kinds = {operation.inputs[0].dtype.kind, operation.outputs[0].dtype.kind}
    return kinds != {"u", "f"} and fits(operation.outputs, MOST_COPIED if len(kinds) == 1 else MOST_ELEMENTS)


@rule("convert_element_type", accepts=_is_convertible)
def _convert(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    before, after = operation.inputs[0].dtype, operation.outputs[0].dtype
    if before == after:
        return x
    if after.kind == "b":
        return emitter.map(OPCODES[before.kind]["ne"], x, emitter.constant(0, before))
    if after.kind == "f":
        return emitter.map("integers.to_float", x)
    if before.kind != "f":
        return wrapped(emitter, x, after)
    x = emitter.map("floats.to_int", x)
    if after == emitter.words.whole:
        return x
    least, most = (emitter.constant(limit, after) for limit in (np.iinfo(after).min, np.iinfo(after).max))
    return emitter.map("integers.min", emitter.map("integers.max", x, least), most)
