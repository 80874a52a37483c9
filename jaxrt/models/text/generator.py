"""Generates text from a language model, through the cache that pulsing derives."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrt.errors import Error, InputError
from jaxrt.models.gpt2 import GPT2
from jaxrt.models.llama import Llama
from jaxrt.models.pretrained import read_model
from jaxrt.models.published.files import ModelFiles
from jaxrt.models.text import transcript as transcripts
from jaxrt.models.text.reply import Ending, Reply
from jaxrt.models.text.sampling import Sampling
from jaxrt.models.text.tokenizer import Tokenizer
from jaxrt.models.text.transcript import Saved, Transcript
from jaxrt.runtime import Plan

CAPACITY = 2048
_GREEDY = Sampling()


class Generator:
    """Any causal `model(ids [1, T]) -> logits [1, T, V]`, made ready to write.

    `capacity` is the most tokens that a conversation can hold: by default 2048, or a reference model's
    context if that is less. The dtypes are `Plan`'s.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        *,
        capacity: int | None = None,
        weight_dtype: str | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        context = model.config.context if isinstance(model, Llama | GPT2) else None
        if capacity is None:
            capacity = min(CAPACITY, context or CAPACITY)
        if capacity < 1 or (context and capacity > context):
            most = f" and at most the model's context, {context}" if context else ""
            raise InputError(f"the capacity is {capacity} tokens, and must be at least 1{most}.")
        self.tokenizer, self.capacity = tokenizer, capacity
        self.weight_dtype, self.compute_dtype = weight_dtype, compute_dtype
        self._vocabulary = model.config.vocabulary if context else None
        plan = Plan(model, "i32[1,T]", weight_dtype=weight_dtype, compute_dtype=compute_dtype)
        self.pulsed = plan.pulse("T", 1, capacity=capacity)

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **options: Any) -> "Generator":
        """From a hub id, a model folder or a GGUF file. `options` are the constructor's."""
        files = ModelFiles(source)
        model = read_model(files)
        if not isinstance(model, Llama | GPT2):
            raise InputError(f"{source} is a {type(model).__name__}, which does not generate text.")
        return cls(model, Tokenizer.from_pretrained(files.path), **options)

    def conversation(self, *, system: str | None = None, chat: bool | None = None) -> "Conversation":
        """A new conversation. It is a chat if the model has a template, unless `chat` says otherwise."""
        return Conversation(self, self._opening(system, chat))

    def resume(self, path: str | os.PathLike[str]) -> "Conversation":
        """A saved conversation, with its cache, so that nothing is read again."""
        saved, stream = transcripts.read(Path(path))
        if saved.capacity != self.capacity:
            raise InputError(
                f"{path} was saved with a capacity of {saved.capacity} tokens, not {self.capacity}. "
                "Resume it with the same."
            )
        return Conversation(self, saved.transcript, self.pulsed.restore(stream), saved.read)

    def batch(
        self,
        prompts: Iterable[str],
        sampling: Sampling = _GREEDY,
        *,
        lanes: int = 8,
        system: str | None = None,
        chat: bool | None = None,
    ) -> Iterator[Reply]:
        """A finished reply for each prompt, in order, as a new conversation would give it.

        Up to `lanes` replies share each device call, and a waiting prompt takes over a lane as soon as
        it is free. Every prompt is checked before the first is run.
        """
        if lanes < 1 or isinstance(prompts, str):
            raise InputError("a batch needs a list of prompts, and at least 1 lane.")
        opening, replies = self._opening(system, chat), []
        for number, prompt in enumerate(prompts, 1):
            try:
                replies.append(self._reply(opening.asked(prompt, self.tokenizer), sampling))
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from None
        return (
            _run_together(self.pulsed.pool(min(lanes, len(replies))), replies, lanes) if replies else iter(())
        )

    def _opening(self, system: str | None, chat: bool | None) -> Transcript:
        chat = self.tokenizer.template is not None if chat is None else chat
        if system is not None and not chat:
            raise InputError("a system message needs a chat template. In plain text, put it in the prompt.")
        return Transcript(chat, () if system is None else (("system", system),))

    def _reply(self, transcript: Transcript, sampling: Sampling) -> Reply:
        tokens = transcript.tokens
        if len(tokens) > self.capacity:
            raise InputError(
                f"the text so far has {len(tokens)} tokens, and the capacity is {self.capacity}. "
                "Shorten it, or start again with a larger capacity."
            )
        if self._vocabulary and max(tokens) >= self._vocabulary:
            raise InputError(
                f"the tokenizer gives id {max(tokens)}, and the model has only {self._vocabulary} tokens. "
                "Use the tokenizer that came with it."
            )
        continues = not transcript.chat or bool(transcript.messages[-1][1])
        return Reply(self.tokenizer, tokens, sampling, self.capacity, continues)


def _run_together(pool: Any, replies: list[Reply], lanes: int) -> Iterator[Reply]:
    waiting, unreported = deque(replies), deque(replies)
    running: dict[Any, Reply] = {}
    while unreported:
        unread = {lane: reply.tokens[-1:] for lane, reply in running.items()}
        while waiting and len(running) < lanes:
            lane = pool.open()
            running[lane] = waiting.popleft()
            unread[lane] = running[lane].tokens
        logits = pool.push({lane: np.array([ids], np.int32) for lane, ids in unread.items()}, last=1)
        for lane in unread:
            running[lane].add(np.asarray(logits[lane])[0, -1])
            if running[lane].ended:
                pool.close(lane, flush=False)
                del running[lane]
        while unreported and unreported[0].ended:
            yield unreported.popleft()


class Conversation:
    """A growing text and the stream that has read it. `Generator.conversation` and `.resume` make one."""

    def __init__(
        self, generator: Generator, transcript: Transcript, stream: Any = None, read: tuple[int, ...] = ()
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

    def reply(self, prompt: str = "", sampling: Sampling = _GREEDY) -> Iterator[str]:
        """Yields the reply to `prompt` piece by piece. An empty prompt lets the last reply go on.

        A refused prompt changes nothing. If the caller stops early, the reply so far is kept.
        """
        asked = self._transcript.asked(prompt, self._generator.tokenizer)
        return self._write(asked, self._generator._reply(asked, sampling))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for `Generator.resume`. A failed save leaves an earlier one there whole."""
        generator = self._generator
        saved = Saved(
            transcript=self._transcript,
            read=self._read,
            capacity=generator.capacity,
            weight_dtype=generator.weight_dtype,
            compute_dtype=generator.compute_dtype,
        )
        stream = self._stream if self._read else generator.pulsed.session()
        transcripts.write(Path(path), saved, stream.freeze().save)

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
        logits = np.asarray(self._stream.push(np.array([tokens[shared:]], np.int32), last=1))
        self._read = tokens
        return logits[0, -1]  # type: ignore[no-any-return]
