"""Text to token ids and back."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from nanogpt_gpu.data.tokenizers.chat import ANSWER, OWN_TEMPLATE, ChatTemplate, Conversation, Piece
from nanogpt_gpu.data.wording import listed
from nanogpt_gpu.errors import UserError

Encoded = tuple[list[int], list[bool]]  # ids, and whether each is in the loss


class Tokenizer(ABC):
    special_tokens: Mapping[str, int] = {}  # by their spelling, which in a text is only text
    bos: int | None = None
    eos: int | None = None
    stop_ids: frozenset[int] = frozenset()  # these end an answer
    chat_template: str | None = None  # in jinja, as transformers takes it

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def encode_array(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    def encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise UserError(f"encode takes one string, not a {type(text).__name__}.")
        return list(self.encode_array(text).tolist())

    def encode_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Many texts at once, for a caller that has already asked which of their characters are `unknown`."""
        return [self.encode_array(text) for text in texts]

    def unknown(self, characters: Iterable[str]) -> list[str]:
        """Those of `characters` that no token stands for."""
        return []

    def start_ids(self) -> list[int]:
        """What an empty prompt stands for: whatever came before a text in training."""
        if self.chat_template == OWN_TEMPLATE:  # such a model has learnt to write nothing but answers
            return [self.special_tokens[ANSWER]]
        if (marker := self.eos if self.bos is None else self.bos) is not None:
            return [marker]
        return [0] if self.unknown("\n") else self.encode("\n") or [0]

    def prompt_ids(self, prompt: str) -> list[int]:
        """The ids from which a model continues `prompt`. There is always at least one."""
        return self.encode(prompt) or self.start_ids()

    def stream(self) -> Callable[[Sequence[int]], str]:
        """A function from the next ids to the next text, which holds back a character until it is whole."""
        return self.decode

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """For each id, how many bytes of UTF-8 text it stands for. A special token stands for none."""
        sizes = np.array(self._spelt_bytes(), np.int64)
        sizes[list(self.special_tokens.values())] = 0
        return sizes

    def _spelt_bytes(self) -> list[int]:
        return [len(self.decode([i]).encode(errors="replace")) for i in range(self.vocab_size)]

    @property
    def has_chat(self) -> bool:
        return self.chat_template is not None

    @property
    def plain_template(self) -> str | None:
        """A chat format that needs no new token, if this kind of tokenizer can have one."""
        return None

    def with_template(self, chat_template: str) -> Self:
        other = copy(self)
        other.chat_template = chat_template
        vars(other).pop("_template", None)
        return other

    def encode_conversation(self, messages: Conversation, *, open_answer: bool = False) -> Encoded:
        """Ids, and whether each is part of an answer. `open_answer` ends on the assistant's opening marker."""
        pieces = self._template.pieces(messages, open_answer)
        self._refuse_unknown("".join(part for part, _ in pieces if isinstance(part, str)))
        return self._encode_pieces([pieces])[0]

    def encode_conversations(self, conversations: Sequence[Conversation]) -> list[Encoded]:
        """Many at once, on the terms of `encode_texts`."""
        return [self.encode_conversation(messages) for messages in conversations]

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise UserError(
                "This model has no chat format, as it was not trained on conversations. Use `sample` to continue a "
                "text, or train on records of `messages` or of a prompt and a response."
            )
        return ChatTemplate(self.chat_template, self.special_tokens, self.bos, self.eos)

    def _encode_pieces(self, conversations: Sequence[list[Piece]]) -> list[Encoded]:
        encoded = []
        for pieces in conversations:
            runs = [(self.encode(part) if isinstance(part, str) else [part], counted) for part, counted in pieces]
            encoded.append(([i for ids, _ in runs for i in ids], [counted for ids, counted in runs for _ in ids]))
        return encoded

    def _refuse_unknown(self, text: str) -> None:
        if unknown := self.unknown(sorted(set(text))):
            raise UserError(
                f"The model has no token for {listed(map(repr, unknown))}: its training text had none. Leave them out."
            )

    def _checked(self, ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, ids.tolist() if isinstance(ids, np.ndarray) else ids))
        except TypeError:
            raise UserError("Token ids must be one sequence of whole numbers. Of a batch, give one row.") from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise UserError(f"Token ids run from 0 to {self.vocab_size - 1}, not from {min(ids)} to {max(ids)}.")
        return ids
