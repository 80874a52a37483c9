"""Generates text from a language model, through the cache that pulsing derives."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxrt.errors import CheckpointError, InputError
from jaxrt.models.gpt2 import GPT2
from jaxrt.models.llama import Llama
from jaxrt.models.pretrained import read_model
from jaxrt.models.published.files import ModelFiles
from jaxrt.models.text.conversation import Conversation, begin_reply
from jaxrt.models.text.reply import Reply
from jaxrt.models.text.sampling import GREEDY, Sampling
from jaxrt.models.text.tokenizer import Tokenizer
from jaxrt.models.text.transcript import Transcript
from jaxrt.runtime import Plan, Stream

CAPACITY = 2048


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
        self.vocabulary = model.config.vocabulary if context else None
        plan = Plan(model, "i32[1,T]", weight_dtype=weight_dtype, compute_dtype=compute_dtype)
        self.pulsed = plan.pulse("T", 1, capacity=capacity)

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **options: Any) -> "Generator":
        """From a hub id, a model folder or a GGUF file. `options` are the constructor's."""
        files = ModelFiles(source)
        with ThreadPoolExecutor(1) as thread:
            # A tokenizer is built outside the interpreter. One in a GGUF file waits for that to be fetched.
            has_own = (files.folder / "tokenizer.json").exists()
            early = thread.submit(Tokenizer.from_pretrained, files.path) if has_own else None
            model = read_model(files)
        if not isinstance(model, Llama | GPT2):
            raise InputError(f"{source} is a {type(model).__name__}, which does not generate text.")
        return cls(model, early.result() if early else Tokenizer.from_pretrained(files.path), **options)

    def conversation(self, *, system: str | None = None, chat: bool | None = None) -> "Conversation":
        """A new conversation. It is a chat if the model has a template, unless `chat` says otherwise."""
        return Conversation(self, self._opening(system, chat))

    def resume(self, path: str | os.PathLike[str]) -> "Conversation":
        """A saved conversation, with its cache, so that nothing is read again."""
        from jaxrt.models.text import stored

        saved, state = stored.read(Path(path))
        if len(saved.read) > self.capacity:
            raise InputError(
                f"{path} has read {len(saved.read)} tokens, and the capacity is {self.capacity}. "
                f"Resume it with the capacity that it was saved with, {saved.capacity}, or a larger one."
            )
        stream = cast(Stream, self.pulsed.restore(state))
        if stream.frames != len(saved.read):
            raise CheckpointError(
                f"{path} is damaged: its stream has read {stream.frames} tokens, "
                f"and its index says {len(saved.read)}."
            )
        return Conversation(self, saved.transcript, stream, saved.read)

    def batch(
        self,
        prompts: Iterable[str],
        sampling: Sampling = GREEDY,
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
                replies.append(begin_reply(self, opening.asked(prompt, self.tokenizer), sampling))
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
