"""One conversation with a model, in one stream."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.models.text.reply import Ending, Reply
from jaxrt.models.text.sampling import GREEDY, Sampling
from jaxrt.models.text.template import Message
from jaxrt.models.text.tokenizer import Tokenizer
from jaxrt.models.text.transcript import Transcript
from jaxrt.runtime import PulsedPlan
from jaxrt.runtime.placement import fetched


class Speaker(Protocol):
    """What a conversation needs of its `Generator`."""

    tokenizer: Tokenizer
    pulsed: PulsedPlan
    capacity: int
    vocabulary: int | None
    weight_dtype: str | None
    compute_dtype: str | None


class Conversation:
    """A growing text and the stream that has read it. `Generator.conversation` and `.resume` make one."""

    def __init__(
        self, generator: Speaker, transcript: Transcript, stream: Any = None, read: tuple[int, ...] = ()
    ) -> None:
        self._generator, self._transcript = generator, transcript
        self._stream, self._read = stream, read
        self._listed: list[dict[str, str]] = []
        self._listed_from: Transcript | None = None
        self.ended: Ending | None = None
        """Why the last reply ended: `"stop"`, `"max_tokens"` or `"capacity"`; `None` until it has."""

    @property
    def messages(self) -> list[dict[str, str]]:
        """The `role` and `content` of everything said so far. Edit or replace it to change the conversation.

        A reply makes a new list, and leaves the old one as it was.
        """
        if self._listed_from is not self._transcript:
            self._listed, self._listed_from = self._current().listed(), self._transcript
        return self._listed

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self._transcript = self._transcript.edited(messages)
        self._listed, self._listed_from = self._transcript.listed(), self._transcript

    @property
    def tokens(self) -> tuple[int, ...]:
        """The ids of the text so far. After an edit there are none until the next reply."""
        return self._current().tokens

    @property
    def held(self) -> str:
        """The end of a cut reply that has not been yielded, as it may be the start of a stop text."""
        return self._current().held

    def reply(self, prompt: str = "", sampling: Sampling = GREEDY) -> Iterator[str]:
        """Yields the reply to `prompt` piece by piece. An empty prompt lets the last reply go on.

        A refused prompt changes nothing. If the caller stops early, the reply so far is kept.
        """
        before = self._current()
        asked = before.asked(prompt, self._generator.tokenizer)
        return self._write(before, asked, begin_reply(self._generator, asked, sampling))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for `Generator.resume`. A failed save leaves an earlier one there whole."""
        from jaxrt.models.text import stored

        generator = self._generator
        saved = stored.Saved(
            transcript=self._current(),
            read=self._read,
            capacity=generator.capacity,
            weight_dtype=generator.weight_dtype,
            compute_dtype=generator.compute_dtype,
        )
        stream = self._stream if self._read else generator.pulsed.session()
        stored.write(Path(path), saved, stream.freeze().save)

    def _current(self) -> Transcript:
        """The transcript, with any edit that has been made to `messages`."""
        source = self._listed_from
        if source is None or self._listed == source.listed():
            return self._transcript
        if source is not self._transcript:
            self._listed_from = None
            raise InputError(
                "a list that `messages` gave before the last reply has been edited, which changes nothing. "
                "Read `messages` again and edit that, assign your list to it, or work on a copy."
            )
        self._transcript = self._listed_from = source.edited(self._listed)
        return self._transcript

    def _write(self, before: Transcript, asked: Transcript, reply: Reply) -> Iterator[str]:
        self.ended = None
        for piece in self._pieces(reply):
            if self._current() is not before:
                raise InputError("the conversation has changed since this reply began. Call `reply` again.")
            self._transcript = before = asked.answered(reply)
            self.ended = reply.ended
            if piece:
                yield piece

    def _pieces(self, reply: Reply) -> Iterator[str]:
        if reply.ended:  # It had already reached a stop text.
            yield reply.text
        while not reply.ended:
            yield reply.add(self._logits_after(tuple(reply.tokens)))
        if piece := reply.settle(self._logits_after):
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
        logits: np.ndarray = fetched(self._stream.push(np.array([tokens[shared:]], np.int32), last=1))[0, -1]
        self._read = tokens
        return logits


def begin_reply(generator: Speaker, transcript: Transcript, sampling: Sampling) -> Reply:
    """A reply to the transcript, which must fit the model and its cache."""
    tokens = transcript.tokens
    if len(tokens) > generator.capacity:
        raise InputError(
            f"the text so far has {len(tokens)} tokens, and the capacity is {generator.capacity}. "
            "Shorten it, or save the conversation and resume it with a larger capacity."
        )
    if generator.vocabulary and max(tokens) >= generator.vocabulary:
        raise InputError(
            f"the tokenizer gives id {max(tokens)}, and the model has only {generator.vocabulary} tokens. "
            "Use the tokenizer that came with it."
        )
    continues = not transcript.chat or bool(transcript.messages[-1][1])
    return Reply(generator.tokenizer, tokens, sampling, generator.capacity, continues, tail=transcript.tail)
