"""The fields of a protobuf message, found without reading what they hold."""

from collections.abc import Iterator

from jaxrt.errors import CheckpointError
from jaxrt.formats.io.limits import check_header
from jaxrt.formats.io.span import Memory, Span

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_WIRES = {_VARINT, _SIZED, *_FIXED_SIZES}
_FIELD_HEAD_BYTES = 20  # A tag, and then an integer or a length
_SMALL_BYTES = 1024  # A message of this size takes one read, and not one for each field.


class Message:
    """One level of a message. An absent field has protobuf's default, and of several values the last wins."""

    def __init__(self, span: Span) -> None:
        if span.size <= _SMALL_BYTES and not isinstance(span.source, Memory):
            span = Memory(span.source.path, span.read()).span()
        self.span = span
        self._integers: dict[int, list[int]] = {}
        self._parts: dict[int, list[Span]] = {}
        for field, _, value in fields(span):
            if isinstance(value, int):
                self._integers.setdefault(field, []).append(value)
            else:
                self._parts.setdefault(field, []).append(value)

    def count(self, field: int) -> int:
        """How many messages or strings the field has."""
        return len(self._parts.get(field, ()))

    def integer(self, field: int) -> int:
        return self._integers.get(field, [0])[-1]

    def integers(self, field: int) -> list[int]:
        """A repeated field, packed or not."""
        values = list(self._integers.get(field, ()))
        for part in self._parts.get(field, ()):
            check_header(part.size)
            data, at = part.read(), 0
            while at < len(data):
                value, at = _varint(data, at)
                values.append(value)
        return values

    def joined(self, field: int) -> bytes:
        """The bytes of a repeated field of floats, packed or not."""
        return b"".join(part.read() for part in self._parts.get(field, ()))

    def texts(self, field: int) -> list[str]:
        return [_text(part) for part in self._parts.get(field, ())]

    def part(self, field: int) -> Span | None:
        return self._parts[field][-1] if field in self._parts else None

    def text(self, field: int) -> str:
        return "" if (part := self.part(field)) is None else _text(part)

    def messages(self, field: int) -> Iterator["Message"]:
        return map(Message, self._parts.get(field, ()))


def fields(span: Span) -> Iterator[tuple[int, int, int | Span]]:
    """For each field of a message in turn: its number, its offset, and its integer or its bytes."""
    window, start, at = b"", 0, 0
    while (offset := start + at) < span.size:
        if at + _FIELD_HEAD_BYTES > len(window) and start + len(window) < span.size:
            start, at = offset, 0
            window = span.part(start).head(256)
        tag, at = _varint(window, at)
        field, wire = divmod(tag, 8)
        if not field or wire not in _WIRES:
            raise CheckpointError("it is damaged, or not a checkpoint: it is not valid protobuf")
        number, at = (_FIXED_SIZES[wire], at) if wire in _FIXED_SIZES else _varint(window, at)
        if wire == _VARINT:
            yield field, offset, number
        else:
            yield field, offset, span.part(start + at, number)
            at += number


def _text(part: Span) -> str:
    check_header(part.size)
    return part.read().decode(errors="replace")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The integer at a place, and the place after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise CheckpointError("it is cut short or damaged: a protobuf integer has no end")
