"""Which fields of a record hold its text, and the text or the conversation that they make."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.data.readers.files import NoTextError
from nanogpt_gpu.data.source import Messages
from nanogpt_gpu.data.tokenizers.chat import ROLES
from nanogpt_gpu.data.wording import listed
from nanogpt_gpu.errors import UserError

Record = Mapping[str, Any]
Fields = tuple[str, ...]  # one holds a text or messages. Of more, the last is a response and the others its prompt.

USUAL_FIELDS: list[Fields] = [  # the first that a file has is taken
    ("messages",), ("conversations",), ("conversation",), ("text",),
    ("instruction", "input", "output"), ("instruction", "context", "response"), ("context", "question", "answer"),
    ("prompt", "response"), ("prompt", "completion"), ("prompt", "answer"), ("question", "answer"),
    ("question", "response"), ("instruction", "output"), ("instruction", "response"), ("input", "output"),
    ("query", "response"), ("user", "assistant"), ("content",), ("body",),
]  # fmt: skip
OTHER_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
SYSTEM_FIELDS = ("system", "system_prompt")
SPELT_MESSAGES = re.compile(r"""\[\s*\{\s*(["'])(role|content|from)\1""")
TOO_LONG = f"with a conversation of more than {limits.CONVERSATION:,} characters"
LONGEST_NAME = 200
# Mean lengths: a field of prose has more characters than the first, and an id, label or title fewer than the second.
PROSE_LENGTH, LABEL_LENGTH = 20, 40
NUMERIC = re.compile(r"[\d\W]*")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # JSON can spell these


class UnusableError(Exception):
    """Why a record is left out, worded to follow "records"."""


def flattened(record: Record, prefix: str = "") -> dict[str, Any]:
    """By names in lower case, with those of nested fields as in `meta.title`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + str(key).strip().casefold()
        if isinstance(value, dict) and len(name) < LONGEST_NAME:
            flat |= flattened(value, f"{name}.")
        else:
            flat.setdefault(name, value)
    return flat


def named_fields(record: Record, field: str | None) -> Fields | None:
    """The fields that `--field` names, or without it the usual ones, if the record has them."""
    flat, wanted = flattened(record), USUAL_FIELDS
    if field is not None:  # a name may itself hold a comma
        wanted = [(field.strip().casefold(),), tuple(name.strip().casefold() for name in field.split(","))]
    return next((fields for fields in wanted if all(name in flat for name in fields)), None)


def choose_fields(name: str, sample: Sequence[Record], field: str | None) -> Fields:
    records = [flattened(record) for record in sample]
    lengths: dict[str, int] = {}  # of each field's words
    for record in records:
        for key, value in record.items():
            lengths[key] = lengths.get(key, 0) + _length(value)
    names = listed(map(repr, (key[:60] for key in lengths)), 20) or "none"
    if fields := named_fields(lengths, field):
        return fields
    if field is not None:
        raise UserError(f"{name} has no field {field!r} for --field to take. Its fields are {names}.")

    longest, *others = sorted(lengths, key=lambda key: -lengths[key]) or [""]
    mean, runner_up = lengths.get(longest, 0) / len(records), lengths[others[0]] / len(records) if others else 0
    stands_out = len(records) > 1 and mean > max(PROSE_LENGTH, 3 * runner_up) and runner_up < LABEL_LENGTH
    if stands_out or (mean and not others):
        return (longest,)
    # One record alone is a program's settings, most likely.
    raise (UserError if len(records) > 1 and any(lengths.values()) else NoTextError)(
        f"It is not evident which field of {name} holds the text. Its fields are {names}. Name one with "
        "`--field NAME`, or two with `--field PROMPT,RESPONSE`."
    )


def document_of(record: Record, fields: Fields) -> str | Messages:
    flat = flattened(record)
    *prompts, last = (_parsed(flat.get(name)) for name in fields)
    if prompts or is_conversation(last):
        turns = _turns(prompts, last) if prompts else last
        system = next((flat[name] for name in SYSTEM_FIELDS if flat.get(name) and name not in fields), None)
        return _messages(turns, _text(system))
    if not (text := _text(last)).strip():
        raise UnusableError(f"with no text in {fields[0]!r}")
    return text


def is_conversation(value: Any) -> TypeGuard[list[Any]]:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(str(key).strip().casefold() in ("role", "from") for key in first)


def _parsed(value: Any) -> Any:
    """A table's cell holds messages as JSON or, from pandas, as Python prints them."""
    if not isinstance(value, str) or not (start := SPELT_MESSAGES.match(value)):
        return value
    if len(value) > limits.CONVERSATION:
        raise UnusableError(TOO_LONG)
    try:
        return json.loads(value) if start[1] == '"' else ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise UnusableError("whose messages are not valid JSON") from None


def _turns(prompts: list[Any], response: Any) -> list[Any]:
    answer = response if is_conversation(response) else [{"role": "assistant", "content": response}]
    if is_conversation(prompts[0]):
        return [*prompts[0], *answer]
    if not (prompt := "\n\n".join(text for text in map(_text, prompts) if text.strip())):
        raise UnusableError("with no prompt")
    # Preference data repeats the prompt at the start of its messages.
    return [{"role": "user", "content": prompt}, *answer] if _role(flattened(answer[0])) == "assistant" else answer


def _role(turn: Record) -> str:
    role = str(turn.get("role", turn.get("from"))).strip().casefold()
    return OTHER_ROLES.get(role, role)


def _messages(turns: list[Any], system: str) -> Messages:
    messages = []
    for turn in turns:
        flat = flattened(turn) if isinstance(turn, dict) else {}
        if (role := _role(flat)) not in ROLES:
            raise UnusableError("with a role that is not system, user or assistant")
        messages.append({"role": role, "content": _text(flat.get("content", flat.get("value")))})
    if not any(message["role"] == "assistant" and message["content"].strip() for message in messages):
        raise UnusableError("with no answer")
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if sum(len(message["content"]) for message in messages) > limits.CONVERSATION:
        raise UnusableError(TOO_LONG)
    return messages


def _text(value: Any) -> str:
    if isinstance(value, list):  # of paragraphs, or of a message's parts
        return "\n".join(_text(part.get("text") if isinstance(part, dict) else part) for part in value)
    text = "" if value is None else str(value)
    if NOT_TEXT.search(text):
        raise UnusableError("with a NUL or half of a character")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _length(value: Any) -> int:
    if isinstance(value, list):
        return len(str(value)) if is_conversation(value) else sum(map(_length, value))
    return len(value) if isinstance(value, str) and not NUMERIC.fullmatch(value) else 0
