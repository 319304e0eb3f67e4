"""A tokenizer with one token for each character."""

from collections.abc import Iterable

import numpy as np

from nanogpt_gpu.errors import UserError


class CharTokenizer:
    def __init__(self, characters: str) -> None:
        self.characters = characters
        codes = _code_points(characters)
        self._id_of = np.full(codes.max() + 2, -1, np.int32)  # the last entry stands for all above
        self._id_of[codes] = np.arange(len(codes))

    @classmethod
    def fit(cls, text: str) -> "CharTokenizer":
        return cls("".join(sorted(set(text))))

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> list[int]:
        return list(map(int, self.encode_array(text)))

    def encode_array(self, text: str) -> np.ndarray:
        codes = _code_points(text)
        ids = self._id_of.take(codes, mode="clip")
        if ids.min(initial=0) < 0:
            unknown = [chr(code) for code in np.unique(codes[ids < 0])]
            shown = ", ".join(map(repr, unknown[:10])) + (f" and {len(unknown) - 10} more" if len(unknown) > 10 else "")
            raise UserError(f"The model has no token for {shown}: its training text had none. Leave them out.")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        ids = list(map(int, ids))
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise UserError(f"Token ids run from 0 to {self.vocab_size - 1}, not from {min(ids)} to {max(ids)}.")
        return "".join([self.characters[i] for i in ids])


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
