"""Renders a chat template. It comes with a downloaded model, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jaxrt.errors import Error, InputError, require

Message = Mapping[str, str]
"""One entry of a chat: its `role` and its `content`."""


def render(template: str, messages: Sequence[Message], special: Mapping[str, str]) -> str:
    """The text of a chat, up to where the assistant speaks next. `special` has `bos_token` and the like."""
    try:
        return str(_compile(template).render(special, messages=messages, add_generation_prompt=True))
    except Error:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(
            f"the model's chat template failed: {type(error).__name__}: {error}. "
            "Turn it off with --raw, or chat=False."
        ) from error


@lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    sandbox = require("jinja2.sandbox", "text", "A chat template")
    # These settings and names are the ones that templates on the hub are written for.
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    # A `generation` block marks the assistant's words for training, and renders as its body.
    return environment.from_string(
        re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    )


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {reason}")
