"""Rules for elementwise operations."""

import numpy as np
from jax import lax

from jaxrt.graph import Operation
from jaxrt.kernels.machine import kind_of
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.narrow import as_integers, wrapped
from jaxrt.optimize.machine.rules import MOST_COPIED, MOST_ELEMENTS, fits, never, rule
from jaxrt.optimize.machine.tensors import Chosen, Operand, pieces

_ARITHMETIC = ("add", "sub", "mul", "neg", "eq", "ne")
_SIGNED = ("div", "max", "min", "abs", "sign", "lt", "le")
_FUNCTIONS = ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc")
_SERIAL: tuple[str, ...] = (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
)
_SERIAL += ("cbrt", "exp2", "log2", "rem")
_BITWISE = {"and": "integers.both", "or": "integers.either", "xor": "integers.differ"}

OPCODES = {
    "f": {
        k: f"floats.{k}"
        for k in (*_ARITHMETIC, *_SIGNED, *_FUNCTIONS, *_SERIAL, "is_finite", "floor", "ceil")
    },
    "i": {k: f"integers.{k}" for k in (*_ARITHMETIC, *_SIGNED, "rem")} | _BITWISE,
    "u": {k: f"integers.{k}" for k in _ARITHMETIC}
    | {k: f"naturals.{k}" for k in (*_SIGNED, "rem") if k != "abs"}
    | _BITWISE,
    "b": {k: f"integers.{k}" for k in ("eq", "ne", "lt", "le", "max", "min")} | _BITWISE,
}
"""For each kind of dtype, the instruction that stands for a primitive."""

_ALIASES = {"gt": "lt", "ge": "le", "add_any": "add"}
_MOST_SERIAL = 256
"""The limit for instructions that take one element at a time."""
_MOST_PIECES = 16
"""A chain of choices that are only described could double in length at each link."""


def _opcode(operation: Operation) -> str | None:
    return OPCODES[kind_of(operation.inputs[0].dtype)].get(_ALIASES.get(operation.kind, operation.kind))


def _has_opcode(operation: Operation) -> bool:
    dtypes = {value.dtype for value in operation.inputs}
    plain = len(dtypes) == 1 and operation.outputs[0].dtype in (*dtypes, np.dtype(bool))
    return plain and _opcode(operation) is not None


def _is_small(operation: Operation) -> bool:
    (out,) = operation.outputs
    slow = operation.kind in _SERIAL or (operation.kind == "div" and out.dtype.kind != "f")
    slow |= operation.kind in ("erf", "erfc") and out.dtype == np.float64
    return fits([out], _MOST_SERIAL) if slow else fits([out])


@rule(*OPCODES["f"] | OPCODES["i"] | _ALIASES, able=_has_opcode, pays=_is_small, gain=1)
def _direct(emitter: Emitter, operation: Operation, *inputs: Operand) -> Operand:
    opcode = _opcode(operation)
    assert opcode is not None
    return emitter.map(opcode, *(inputs[::-1] if operation.kind in ("gt", "ge") else inputs))


@rule("not", gain=1)
def _not(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    ones = 1 if operation.outputs[0].dtype == bool else -1
    return emitter.map("integers.differ", x, emitter.constant(ones, np.int32))


@rule("shift_left", "shift_right_logical", "shift_right_arithmetic", pays=never, gain=1)
def _shift(emitter: Emitter, operation: Operation, x: Operand, places: Operand) -> Operand:
    if operation.kind == "shift_left":
        return emitter.map("integers.shift_left", x, places)
    kind, family = ("u", "naturals") if operation.kind == "shift_right_logical" else ("i", "integers")
    x = as_integers(emitter, x, operation.inputs[0].dtype, kind)
    return emitter.map(f"{family}.shift_right", x, places)


@rule("population_count", "clz", pays=never, gain=1)
def _count_bits(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    dtype = operation.inputs[0].dtype
    count = emitter.map(f"naturals.{operation.kind}", as_integers(emitter, x, dtype, "u"))
    spare = emitter.constant(emitter.words.spare(dtype), np.int32)
    return emitter.map("integers.sub", count, spare) if operation.kind == "clz" else count


@rule("round", gain=1)
def _round(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    even = operation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return emitter.map("floats.round_even" if even else "floats.round_away", x)


@rule("clamp", gain=1)
def _clamp(emitter: Emitter, operation: Operation, low: Operand, x: Operand, high: Operand) -> Operand:
    opcodes = OPCODES[kind_of(operation.outputs[0].dtype)]
    return emitter.map(opcodes["min"], emitter.map(opcodes["max"], x, low), high)


@rule("square", "integer_pow", gain=1)
def _power(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    (out,), exponent = operation.outputs, operation.params.get("y", 2)
    one, opcodes = emitter.constant(1, out.dtype), OPCODES[kind_of(out.dtype)]
    if exponent == 0:
        return one.broadcast(out.shape)
    power = x
    for bit in f"{abs(exponent):b}"[1:]:
        power = emitter.map(opcodes["mul"], power, power)
        power = emitter.map(opcodes["mul"], power, x) if bit == "1" else power
    return power if exponent > 0 else emitter.map(opcodes["div"], one, power)


@rule("one_minus_square", able=lambda operation: kind_of(operation.inputs[0].dtype) == "f", gain=1)
def _one_minus_square(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    one = emitter.constant(1, np.float32)
    return emitter.map("floats.mul", emitter.map("floats.add", one, x), emitter.map("floats.sub", one, x))


def _is_real_power(operation: Operation) -> bool:
    base, exponent = (kind_of(value.dtype) for value in operation.inputs)
    return base == "f" and exponent in "fi"


@rule("pow", able=_is_real_power, pays=lambda op: fits(op.outputs, _MOST_SERIAL), gain=1)
def _real_power(emitter: Emitter, operation: Operation, base: Operand, exponent: Operand) -> Operand:
    if operation.inputs[1].dtype.kind == "i":
        exponent = emitter.map("integers.to_float", exponent)
    return emitter.map("floats.pow", base, exponent)


def _is_selectable(operation: Operation) -> bool:
    which, *cases = operation.inputs
    return len(cases) == 2 and which.dtype == bool


# A pool chooses between all of a lane's new state and its old state.
@rule("select_n", able=_is_selectable, pays=lambda op: fits(op.outputs, MOST_COPIED), gain=1)
def _select(emitter: Emitter, operation: Operation, which: Operand, zero: Operand, other: Operand) -> Operand:
    which = emitter.view(which)
    if not which.varying and pieces(zero) + pieces(other) <= _MOST_PIECES:
        return Chosen(which, (zero, other), zero.shape)
    return emitter.map("select", which, zero, other)


def _is_small_conversion(operation: Operation) -> bool:
    kinds = {operation.inputs[0].dtype.kind, operation.outputs[0].dtype.kind}
    return kinds != {"u", "f"} and fits(operation.outputs, MOST_COPIED if len(kinds) == 1 else MOST_ELEMENTS)


@rule("convert_element_type", pays=_is_small_conversion)
def _convert(emitter: Emitter, operation: Operation, x: Operand) -> Operand:
    before, after = operation.inputs[0].dtype, operation.outputs[0].dtype
    old, new = kind_of(before), kind_of(after)
    if before == after or (old == "b" and new != "f"):
        return x
    if new == "b":
        return emitter.map(OPCODES[old]["ne"], x, emitter.constant(0, before))
    if old == new and before.itemsize < after.itemsize:
        return x
    if new == "f" and old != "f":
        x = emitter.map("naturals.to_float" if old == "u" else "integers.to_float", x)
    if new == "f" or old != "f":
        return wrapped(emitter, x, after)
    x = emitter.map("floats.to_natural" if new == "u" else "floats.to_int", x)
    if not emitter.words.spare(after):
        return x
    least, most = (emitter.constant(limit, after) for limit in (np.iinfo(after).min, np.iinfo(after).max))
    return emitter.map(OPCODES[new]["min"], emitter.map(OPCODES[new]["max"], x, least), most)
