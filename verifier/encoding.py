"""The canonical encoding."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

KIB = 1 << 10
MIB = 1 << 20
MAX_NUMBER = 1 << 62
NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


class Invalid(Exception):
    """A rule is broken. The message says which."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Invalid(reason)


class NodeId(NamedTuple):
    name: str
    generation: int


class Span(NamedTuple):
    first: int
    last: int


class BlockId(NamedTuple):
    number: int
    digest: bytes


class Reader:
    """Refuses every spelling but the canonical one, so the bytes it has read can be hashed as they are."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def at_end(self) -> bool:
        return self.position == len(self.data)

    def since(self, start: int) -> bytes:
        return self.data[start : self.position]

    def raw(self, length: int) -> bytes:
        require(length <= len(self.data) - self.position, "a value is cut short")
        self.position += length
        return self.data[self.position - length : self.position]

    def integer(self, bits: int = 64) -> int:
        value = 0
        for shift in range(0, bits, 7):
            byte = self.raw(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                require(byte != 0 or shift == 0, "an integer is not as short as possible")
                require(value >> bits == 0, "an integer is too large")
                return value
        raise Invalid("an integer is too large")

    def case(self, count: int) -> int:
        number = self.integer()
        require(number < count, f"a choice has the unknown case {number}")
        return number

    def boolean(self) -> bool:
        return self.case(2) == 1

    def version(self) -> None:
        version = self.raw(1)[0]
        require(version == 1, f"format version {version} is not supported")

    def digest(self) -> bytes:
        return self.raw(32)

    def key(self) -> bytes:
        return self.raw(32)

    def blob(self) -> bytes:
        return self.raw(self.integer())

    def text(self) -> str:
        try:
            return self.blob().decode()
        except UnicodeDecodeError:
            raise Invalid("a text is not UTF-8") from None

    def name(self) -> str:
        name = self.text()
        require(NAME.fullmatch(name) is not None, "a name is malformed")
        return name

    def items(self, item: Callable[["Reader"], T]) -> list[T]:
        # Every item takes a byte or more, so a huge count soon runs out of input.
        return [item(self) for _ in range(self.integer())]

    def option(self, item: Callable[["Reader"], T]) -> T | None:
        return item(self) if self.boolean() else None

    def node_id(self) -> NodeId:
        node = NodeId(self.name(), self.integer(32))
        require(node.generation >= 1, "a generation is 0")
        return node

    def span(self) -> Span:
        span = Span(self.integer(), self.integer())
        require(1 <= span.first <= span.last <= MAX_NUMBER, "a span is out of range")
        return span

    def block_id(self) -> BlockId:
        return BlockId(self.integer(), self.digest())


def decode(data: bytes, value: Callable[[Reader], T]) -> T:
    reader = Reader(data)
    result = value(reader)
    require(reader.at_end(), "bytes follow a value")
    return result
