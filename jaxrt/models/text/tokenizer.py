"""A model's tokenizer, with its chat template and the tokens that end a reply."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrt.errors import CheckpointError, InputError, require
from jaxrt.models.published.files import ModelFiles
from jaxrt.models.published.options import Options
from jaxrt.models.text import gguf_vocabulary
from jaxrt.models.text.template import Message, render

_ROLES = ("bos", "eos", "unk", "pad")


class Tokenizer:
    """Text to token ids and back.

    `spec` is the content of a `tokenizer.json`. `named` gives the texts of `bos_token`, `eos_token` and
    the like, which `template` may use. A reply ends at `eos_token`, and at any id in `stops`.
    """

    def __init__(
        self,
        spec: Mapping[str, Any],
        *,
        template: str | None = None,
        named: Mapping[str, str] | None = None,
        stops: Iterable[int] = (),
    ) -> None:
        tokenizers = require("tokenizers", "text", "Reading text")
        try:
            # Some files ask for padding or truncation, which would change a prompt in silence.
            loaded = tokenizers.Tokenizer.from_str(json.dumps({**spec, "padding": None, "truncation": None}))
            # Only since version 1.0 must a tokenizer be compiled.
            self._inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises a bare Exception.
            raise CheckpointError(f"the model's tokenizer is damaged: {error}") from error
        self.template, self.named = template, dict(named or {})
        added = [token["content"] for token in spec.get("added_tokens") or () if token.get("special")]
        ids = {text: self._inner.token_to_id(text) for text in [*added, *self.named.values()]}
        self.specials: dict[str, int] = {text: token for text, token in ids.items() if token is not None}
        """The id of each special token, by its text."""
        end = self.specials.get(self.named.get("eos_token", ""))
        self.stops = frozenset(stops) | ({end} if end is not None else set())

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str]) -> "Tokenizer":
        """The tokenizer of a hub id, a model folder or a GGUF file."""
        files = ModelFiles(source)
        if not files.has_config and not (files.path / "tokenizer.json").exists():
            with files.open_gguf() as checkpoint:
                options = Options(checkpoint.metadata, files.name)
            spec, named, stops = gguf_vocabulary.read(options)
            return cls(spec, template=options.get("tokenizer.chat_template"), named=named, stops=stops)
        if not (spec := files.json("tokenizer.json")):
            raise CheckpointError(
                f"{files.name} has no tokenizer.json. "
                "The `save_pretrained` of a transformers tokenizer writes one."
            )
        settings = {**files.json("special_tokens_map.json"), **files.json("tokenizer_config.json")}
        tokens = {f"{role}_token": settings.get(f"{role}_token") for role in _ROLES}
        texts = {
            role: token.get("content") if isinstance(token, dict) else token for role, token in tokens.items()
        }
        ends = [files.json(name).get("eos_token_id") for name in ("config.json", "generation_config.json")]
        return cls(
            spec,
            template=files.text("chat_template.jinja") or _default_template(settings.get("chat_template")),
            named={role: text for role, text in texts.items() if isinstance(text, str)},
            stops=[
                t for end in ends for t in (end if isinstance(end, list) else [end]) if isinstance(t, int)
            ],
        )

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        """The ids of `text`. With `framed`, they include what the model expects round it, such as `[CLS]`."""
        if not isinstance(text, str):
            raise InputError(f"encode takes one text, not a {type(text).__name__}. Call it for each.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid UTF-8 at character {error.start}. Convert it first."
            ) from None
        return list(self._inner.encode(text, add_special_tokens=framed).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a chat in the model's template, up to where the assistant speaks next."""
        if self.template is None:
            raise InputError("this model has no chat template, so it can only continue plain text.")
        return self.encode(render(self.template, messages, self.named), framed=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""
        if len(ids) and getattr(ids[0], "ndim", isinstance(ids[0], Sequence)):
            raise InputError("decode takes one sequence of ids, not a batch. Call it for each row.")
        return str(self._inner.decode(ids, skip_special_tokens=True))


def _default_template(entry: Any) -> str | None:
    """A tokenizer's config has one template, or a list of named ones."""
    if isinstance(entry, list):
        named = {item.get("name"): item.get("template") for item in entry if isinstance(item, dict)}
        entry = named.get("default")
    return entry if isinstance(entry, str) else None
