"""Sizes that are written with symbols, such as `2*T+1`, and how they are solved."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxrt.errors import Error, InputError

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


@dataclass(frozen=True)
class Dim:
    """The size of one axis: integers and symbols joined with `+`, `-` and `*`."""

    text: str
    symbols: tuple[str, ...] = field(compare=False)
    _tree: ast.expr = field(compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Dim":
        text = text.strip()
        try:
            tree = ast.parse(text, mode="eval").body
            symbols = tuple(dict.fromkeys(n.id for n in ast.walk(tree) if isinstance(n, ast.Name)))
            dim = cls(text, symbols, tree)
            size = dim.at(dict.fromkeys(symbols, 1))
        except (SyntaxError, ValueError, RecursionError):
            raise Error(
                f"cannot read the size {text!r}. Write integers and symbols with +, - and *, as in 2*T+1."
            ) from None
        if size < 0 and not symbols:
            raise Error(f"the size {text!r} is negative. For a size that varies, write a symbol such as T.")
        return dim

    def at(self, sizes: Mapping[str, int]) -> int:
        """The size, given all of its symbols."""
        return _value(self._tree, sizes)

    def is_linear(self, symbol: str) -> bool:
        return _degree(self._tree, symbol) == 1

    def __str__(self) -> str:
        return self.text


def _value(node: ast.expr, sizes: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.Name(id=name):
            return sizes[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, sizes)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
    raise ValueError(ast.unparse(node))


def _degree(node: ast.expr, symbol: str) -> int:
    match node:
        case ast.Name(id=name):
            return int(name == symbol)
        case ast.UnaryOp(operand=operand):
            return _degree(operand, symbol)
        case ast.BinOp(left=left, op=op, right=right):
            degrees = _degree(left, symbol), _degree(right, symbol)
            return sum(degrees) if isinstance(op, ast.Mult) else max(degrees)
    return 0


def unsolvable(dims: Sequence[Dim]) -> list[str]:
    """The symbols that no order of solving can reach."""
    unknown = dict.fromkeys(symbol for dim in dims for symbol in dim.symbols)
    while symbol := next(filter(None, (_sole_unknown(dim, unknown) for dim in dims)), None):
        del unknown[symbol]
    return list(unknown)


def _sole_unknown(dim: Dim, unknown: Mapping[str, None]) -> str | None:
    left = [symbol for symbol in dim.symbols if symbol in unknown]
    return left[0] if len(left) == 1 and dim.is_linear(left[0]) else None


def solve(axes: Sequence[tuple[Dim, int, str]]) -> dict[str, int]:
    """The symbols for which each `(dim, size, place)` has that size. `place` names it in errors."""
    unknown = dict.fromkeys(symbol for dim, _, _ in axes for symbol in dim.symbols)
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}

    def misfit(dim: Dim, size: int, place: str, problem: str) -> InputError:
        known = "".join(f", and {origins[s]} gives {s}={sizes[s]}" for s in dim.symbols if s in sizes)
        return InputError(f"{place} has size {size}, {problem}{known}.")

    while unknown:
        count = len(unknown)
        for dim, size, place in axes:
            if symbol := _sole_unknown(dim, unknown):
                base = dim.at({**sizes, symbol: 0})
                slope = dim.at({**sizes, symbol: 1}) - base
                if slope == 0:
                    continue
                value, remainder = divmod(size - base, slope)
                if remainder or value < 0:
                    raise misfit(dim, size, place, f"which is not {dim} for any whole {symbol} >= 0")
                sizes[symbol], origins[symbol] = value, place
                del unknown[symbol]
        if len(unknown) == count:
            raise InputError(f"these shapes leave {', '.join(unknown)} open. Pass inputs that are not empty.")
    for dim, size, place in axes:
        if dim.at(sizes) != size:
            wanted = f"{dim} = {dim.at(sizes)}" if dim.symbols else dim
            raise misfit(dim, size, place, f"but the plan needs {wanted}")
    return sizes
