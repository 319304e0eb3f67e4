"""The tokenizer of a checkpoint that came without one. Such a model still takes token ids."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.errors import UserError

REFUSAL = "This model came without a tokenizer.json, so it takes only token ids. For text, put one in its folder."


class NoTokenizer(Tokenizer):
    def __init__(self, vocab_size: int) -> None:
        self._size = vocab_size

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        return cls(description["vocab_size"])

    def to_json(self) -> dict[str, Any]:
        return {"type": "none", "vocab_size": self._size}

    @property
    def vocab_size(self) -> int:
        return self._size

    def encode_array(self, text: str) -> NoReturn:
        raise UserError(REFUSAL)

    def decode(self, ids: Iterable[int]) -> NoReturn:
        raise UserError(REFUSAL)
