"""One conversation with a model, in one stream."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.models.text.reply import Ending, Reply
from jaxrt.models.text.sampling import GREEDY, Sampling
from jaxrt.models.text.transcript import Transcript

if TYPE_CHECKING:
    from jaxrt.models.text.generator import Generator


class Conversation:
    """A growing text and the stream that has read it. `Generator.conversation` and `.resume` make one."""

    def __init__(
        self, generator: "Generator", transcript: Transcript, stream: Any = None, read: tuple[int, ...] = ()
    ) -> None:
        self._generator, self._transcript = generator, transcript
        self._stream, self._read = stream, read
        self.ended: Ending | None = None
        """Why the last reply ended: `"stop"`, `"max_tokens"` or `"capacity"`; `None` until it has."""

    @property
    def messages(self) -> list[dict[str, str]]:
        """The `role` and `content` of everything said so far."""
        return [{"role": role, "content": content} for role, content in self._transcript.messages]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self._transcript.tokens

    def reply(self, prompt: str = "", sampling: Sampling = GREEDY) -> Iterator[str]:
        """Yields the reply to `prompt` piece by piece. An empty prompt lets the last reply go on.

        A refused prompt changes nothing. If the caller stops early, the reply so far is kept.
        """
        asked = self._transcript.asked(prompt, self._generator.tokenizer)
        return self._write(asked, begin_reply(self._generator, asked, sampling))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for `Generator.resume`. A failed save leaves an earlier one there whole."""
        from jaxrt.models.text import stored

        generator = self._generator
        saved = stored.Saved(
            transcript=self._transcript,
            read=self._read,
            capacity=generator.capacity,
            weight_dtype=generator.weight_dtype,
            compute_dtype=generator.compute_dtype,
        )
        stream = self._stream if self._read else generator.pulsed.session()
        stored.write(Path(path), saved, stream.freeze().save)

    def _write(self, asked: Transcript, reply: Reply) -> Iterator[str]:
        self.ended = None
        while not reply.ended:
            piece = reply.add(self._logits_after(tuple(reply.tokens)))
            self._transcript, self.ended = asked.answered(reply.text, reply.tokens), reply.ended
            if piece:
                yield piece

    def _logits_after(self, tokens: tuple[int, ...]) -> np.ndarray:
        """Brings the stream to `tokens`, reading only those after the start that it shares with them."""
        # Until the push is known to have happened, the stream counts as holding nothing of use.
        read, self._read = self._read, ()
        shared = min(len(read), len(tokens) - 1)
        if read[:shared] != tokens[:shared]:
            shared = next(at for at in range(shared) if read[at] != tokens[at])
        if 0 < shared < len(read):
            try:
                self._stream.truncate(shared)
            except Error:  # A sliding window or a recurrence cannot go back.
                shared = 0
        if not shared:
            self._stream = self._generator.pulsed.session()
        logits: np.ndarray = np.asarray(self._stream.push(np.array([tokens[shared:]], np.int32), last=1))[
            0, -1
        ]
        self._read = tokens
        return logits


def begin_reply(generator: "Generator", transcript: Transcript, sampling: Sampling) -> Reply:
    """An empty reply to the transcript, which must fit the model and its cache."""
    tokens = transcript.tokens
    if len(tokens) > generator.capacity:
        raise InputError(
            f"the text so far has {len(tokens)} tokens, and the capacity is {generator.capacity}. "
            "Shorten it, or start again with a larger capacity."
        )
    if generator.vocabulary and max(tokens) >= generator.vocabulary:
        raise InputError(
            f"the tokenizer gives id {max(tokens)}, and the model has only {generator.vocabulary} tokens. "
            "Use the tokenizer that came with it."
        )
    continues = not transcript.chat or bool(transcript.messages[-1][1])
    return Reply(generator.tokenizer, tokens, sampling, generator.capacity, continues)
