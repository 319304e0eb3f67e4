"""Chat templates: from messages to the text and special tokens that a model sees, and which of them are answers."""

import json
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn
from uuid import uuid4

from nanogpt_gpu.errors import UserError

Conversation = Sequence[Mapping[str, str]]
Piece = tuple[str | int, bool]  # text or a special token's id, and whether it is in the loss

END, ANSWER = "<|endoftext|>", "<|assistant|>"
CHAT_TOKENS = (END, "<|system|>", "<|user|>", ANSWER)
ROLES = ("system", "user", "assistant")
OWN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('a role is system, user or assistant, not ' + message['role']) }}"
    "{% endif %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}<|endoftext|>{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# For a model that was not made for chat: in words, and for one that cannot even end a turn, a line each.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ': ' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
BARE_TEMPLATE = "{% for message in messages %}{{ message['content'] + '\\n' }}{% endfor %}"

# Marks that pass through a template with the messages. They are random, so that no text holds one.
MARK = f"\ue000{uuid4().int}"
OPEN, CLOSE = f"{MARK}(", f"{MARK})"
ESCAPED = re.compile(rf"{MARK}\[(\d+)\]")


def own_template(special_tokens: Collection[str]) -> str | None:
    """Our conversation format, for a vocabulary that has its markers."""
    return OWN_TEMPLATE if set(CHAT_TOKENS) <= set(special_tokens) else None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, int], bos: int | None, eos: int | None) -> None:
        self._ids, self._spellings = special_tokens, {i: token for token, i in special_tokens.items()}
        self._variables = {
            name: self._spellings[i] for name, i in (("bos_token", bos), ("eos_token", eos)) if i in self._spellings
        }
        any_special = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)"
        self._special, self._end_of_turn = re.compile(f"({any_special})"), re.compile(rf"\s*(?:{any_special})?")
        # Templates mark answers with this tag for transformers. Few have it, so here answers are found without it.
        self._source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)

    def pieces(self, messages: Conversation, open_answer: bool) -> list[Piece]:
        rendered = self._render([self._marked(message) for message in messages], open_answer)
        pieces: list[Piece] = []
        for run, counted in self._runs(rendered):
            for place, part in enumerate(self._special.split(run.replace(OPEN, "").replace(CLOSE, ""))):
                if place % 2:
                    pieces.append((self._ids[part], counted))
                elif part:
                    pieces.append((ESCAPED.sub(lambda match: self._spellings[int(match[1])], part), counted))
        return pieces

    def _marked(self, message: Mapping[str, str]) -> dict[str, str]:
        """The message with what it spells of special tokens hidden, and with an answer between two marks."""
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise UserError(f'A message is like {{"role": "user", "content": "Hello"}}, not {message!r:.80}.')
        role, content = (
            self._special.sub(lambda match: f"{MARK}[{self._ids[match[0]]}]", message[key])
            for key in ("role", "content")
        )
        if role == "assistant":  # the marks go inside any white space, which a template may trim
            stripped = content.rstrip()
            start, end = len(stripped) - len(stripped.lstrip()), len(stripped)
            content = f"{content[:start]}{OPEN}{content[start:end]}{CLOSE}{content[end:]}"
        return {"role": role, "content": content}

    def _runs(self, rendered: str) -> Iterator[tuple[str, bool]]:
        """Prompts and answers in turn. An answer runs from the template's opening to the token that ends the turn."""
        done = 0
        while (close := rendered.find(CLOSE, done)) >= 0:
            start = rendered.find(OPEN, done, close)
            if start < 0:  # the template has cut the start off, as some do with an answer's reasoning
                start = close
            if self._opening and (opening := rendered.rfind(self._opening, done, start)) >= 0:
                start = opening + len(self._opening)
            end = close + len(CLOSE)
            if end_of_turn := self._end_of_turn.match(rendered, end):
                end = end_of_turn.end()
            yield rendered[done:start], False
            yield rendered[start:end], True
            done = end
        yield rendered[done:], False

    @cached_property
    def _opening(self) -> str:
        question = [{"role": "user", "content": "?"}]
        return self._render(question, True).removeprefix(self._render(question, False))

    def _render(self, messages: Conversation, open_answer: bool) -> str:
        try:
            return str(self._compiled.render(messages=messages, add_generation_prompt=open_answer, **self._variables))
        except Exception as error:  # a template is somebody else's program
            raise UserError(f"The model's chat template does not take this conversation: {error}.") from None

    @cached_property
    def _compiled(self) -> Any:
        """The template, with the settings and functions that its authors had in transformers."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals.update(raise_exception=_raise, strftime_now=lambda form: time.strftime(form))
        return sandbox.from_string(self._source)


def _raise(message: str) -> NoReturn:
    raise ValueError(message.rstrip("."))
