"""What has been said in a conversation."""

from dataclasses import dataclass, replace

from jaxrt.errors import InputError
from jaxrt.models.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Transcript:
    """A conversation so far. Without `chat`, its messages are joined as plain text."""

    chat: bool
    messages: tuple[tuple[str, str], ...] = ()
    """The role and the content of each."""
    tokens: tuple[int, ...] = ()

    @property
    def answering(self) -> bool:
        """Whether the last message is the assistant's."""
        return bool(self.messages) and self.messages[-1][0] == "assistant"

    def asked(self, prompt: str, tokenizer: Tokenizer) -> "Transcript":
        """With `prompt` added, ready for a reply. An empty prompt lets the last reply go on."""
        if not prompt and self.answering:
            return self
        messages = (*self.messages, ("user", prompt))
        if self.chat:
            tokens = tokenizer.encode_chat([{"role": role, "content": text} for role, text in messages])
        else:
            tokens = tokenizer.encode("".join(text for _, text in messages))
        if not tokens:
            raise InputError("the prompt is empty, and the model needs at least one token to go on from.")
        return Transcript(self.chat, (*messages, ("assistant", "")), tuple(tokens))

    def answered(self, text: str, tokens: list[int]) -> "Transcript":
        """With `text` added to the last message, and `tokens` for the whole."""
        *earlier, (role, start) = self.messages
        return replace(self, messages=(*earlier, (role, start + text)), tokens=tuple(tokens))
