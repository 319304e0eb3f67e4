"""Records from JSON and JSON Lines, read a value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.data.readers.fields import flattened, is_conversation, named_fields
from nanogpt_gpu.data.readers.files import CHUNK, File, Text, text_of
from nanogpt_gpu.errors import UserError


class _Number(str):
    """As it was spelt, since it may be an answer."""


DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number)
NEXT = re.compile(r"[^\s\ufeff]")  # joined files have a BOM each


def json_records(file: File, field: str | None) -> Iterator[dict[str, Any]]:
    with text_of(file) as text:
        values = _Values(text)
        # A list too long for the first read is not parsed whole.
        if values.peek() == "[" and len(values.buffer) >= CHUNK and file.suffix == ".json":
            for value in values.elements():
                yield from _records(value)
        first = True
        while values.peek():
            value = values.take()
            yield from _records(_unwrapped(value, field) if first and not values.peek() else value)
            first = False


def _unwrapped(value: Any, field: str | None) -> Any:
    """The records of a file like {"version": 1, "data": [...]}, or of one that holds a list for each field."""
    if not isinstance(value, dict):
        return value
    if fields := named_fields(value, field):
        columns = [flattened(value)[name] for name in fields]
        are_lists = all(isinstance(column, list) and not is_conversation(column) for column in columns)
        if not are_lists or len(set(map(len, columns))) > 1:
            return value
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
    lists = [item for item in value.values() if item and isinstance(item, list) and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 else value


def _records(value: Any) -> Iterator[dict[str, Any]]:
    for item in value if isinstance(value, list) and not is_conversation(value) else [value]:
        if isinstance(item, dict):
            yield item
        elif is_conversation(item):
            yield {"messages": item}
        else:
            yield {"text": item} if type(item) is str else {}


class _Values:
    def __init__(self, text: Text) -> None:
        self.text, self.buffer, self.place = text, "", 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := NEXT.search(self.buffer, self.place)):
            self.place = len(self.buffer)
            if not self._read_more():
                return ""
        self.place = found.start()
        return found[0]

    def take(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.place)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if not unfinished or not self._read_more():
                    raise self._invalid(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
                continue
            if end == len(self.buffer) and self._read_more():  # a number may go on
                continue
            brackets = self.buffer.count("[", self.place, end) + self.buffer.count("{", self.place, end)
            if brackets > limits.NESTING and _depth(value) > limits.NESTING:
                raise self._too_deep()
            self.place = end
            return value

    def elements(self) -> Iterator[Any]:
        self.place += 1
        while self.peek() != "]":
            yield self.take()
            if (following := self.peek()) not in (",", "]"):
                raise self._invalid("Expecting ',' or ']'", self.place)
            self.place += following == ","
        self.place += 1

    def _read_more(self) -> bool:
        held = len(self.buffer) - self.place
        if held > limits.RECORD:
            raise limits.record_too_long(self.text.name, self._line(self.place))
        # Doubling keeps the time spent on parsing a long value again in proportion to its length.
        if more := self.text.read(min(max(CHUNK, held), limits.RECORD + 1 - held)):
            self.buffer, self.place = self.buffer[self.place :] + more, 0
        return bool(more)

    def _line(self, place: int) -> int:
        return self.text.line - self.buffer.count("\n", place)

    def _invalid(self, problem: str, place: int) -> UserError:
        return UserError(
            f"{self.text.name} is not valid JSON at line {self._line(place):,}, near "
            f"{self.buffer[max(self.place, place - 20) : place + 20]!r}: {problem}. Mend or remove that line."
        )

    def _too_deep(self) -> UserError:
        return UserError(
            f"{self.text.name} has JSON nested more than {limits.NESTING} deep at line {self._line(self.place):,}. "
            "Remove that record."
        )


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
    ]:
        depth, level = depth + 1, [child for item in level for child in item]
    return depth
