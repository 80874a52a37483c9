"""Lets operators share a set of attributes."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def forwards(target: Callable[..., Any]) -> Callable[[F], F]:
    """Declares that a function's `**options` are the keywords of `target`, for the table to check."""

    def declare(function: F) -> F:
        signature = inspect.signature(function)
        own = {name: p for name, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
        theirs = inspect.signature(target).parameters.values()
        shared = (p for p in theirs if p.kind == p.KEYWORD_ONLY and p.name not in own)
        vars(function)["__signature__"] = signature.replace(parameters=[*own.values(), *shared])
        return function

    return declare
