"""A tokenizer with one token for each character."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.chat import END, own_template


class CharTokenizer(Tokenizer):
    def __init__(self, characters: str, special_tokens: Sequence[str] = ()) -> None:
        """A character's id is its place in `characters`. The special tokens come after them."""
        self.characters = characters
        self.special_tokens = {token: i for i, token in enumerate(special_tokens, len(characters))}
        self.eos = self.special_tokens.get(END)
        self.stop_ids = frozenset(() if self.eos is None else [self.eos])
        self.chat_template = own_template(special_tokens)
        self._spellings = [*characters, *special_tokens]
        self._known = frozenset(characters)
        self._codes = codes = code_points(characters).astype("<u4")
        self._id_of = np.full(codes.max() + 2, -1, np.int32)  # the last entry stands for all above
        self._id_of[codes] = np.arange(len(codes))

    @classmethod
    def fit(cls, text: str, special_tokens: Sequence[str] = ()) -> Self:
        return cls("".join(sorted(set(text))), special_tokens)

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        return cls(description["characters"], description.get("special_tokens", ()))

    def to_json(self) -> dict[str, Any]:
        special = {"special_tokens": list(self.special_tokens)} if self.special_tokens else {}
        return {"type": "char", "characters": self.characters, **special}

    @property
    def vocab_size(self) -> int:
        return len(self._spellings)

    def unknown(self, characters: Iterable[str]) -> list[str]:
        return [character for character in characters if not self._known.issuperset(self._respelt(character))]

    def encode_array(self, text: str) -> np.ndarray:
        ids = self._id_of.take(code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            text = unicodedata.normalize("NFC", text)
            self._refuse_unknown(text)
            ids = self._id_of.take(code_points("".join(map(self._respelt, text))))
        return ids

    def _refuse_unknown(self, text: str) -> None:
        if not self._known.issuperset(text):
            super()._refuse_unknown(unicodedata.normalize("NFC", text))

    def _respelt(self, character: str) -> str:
        """A vocabulary may hold é as one character, or as e and an accent."""
        return character if character in self._known else unicodedata.normalize("NFD", character)

    def decode(self, ids: Iterable[int]) -> str:
        if isinstance(ids, np.ndarray) and _is_row_below(ids, len(self.characters)):
            return self._codes[ids].tobytes().decode("utf-32-le", "surrogatepass")
        return "".join([self._spellings[i] for i in self._checked(ids)])


def _is_row_below(ids: np.ndarray, limit: int) -> bool:
    return bool(ids.ndim == 1 and ids.dtype.kind in "iu" and ids.size and 0 <= ids.min() <= ids.max() < limit)


def code_points(text: str) -> np.ndarray:
    if text.isascii():  # a quarter of the memory to pass over
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
