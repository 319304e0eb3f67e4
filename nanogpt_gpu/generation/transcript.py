"""One sample's tokens, turned into text as they come."""

from collections.abc import Sequence

from nanogpt_gpu.data.tokenizers import Tokenizer

BETWEEN_DOCUMENTS = "\n\n"


class Transcript:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), documents: float = 1) -> None:
        """The text that follows `prompt`, up to the end of so many `documents`. Special tokens spell nothing."""
        self._tokenizer, self._documents_left = tokenizer, documents
        self._markers = tokenizer.stop_ids.union(tokenizer.special_tokens.values())
        self._gap = ""  # shown only if more text follows
        self._start_document()
        self._spell([i for i in prompt if i not in self._markers])  # a token's spelling can depend on those before

    @property
    def has_ended(self) -> bool:
        return self._documents_left == 0

    def add(self, ids: list[int]) -> str:
        text, start = "", 0
        for place in () if self._markers.isdisjoint(ids) else [n for n, i in enumerate(ids) if i in self._markers]:
            text += self._spell(ids[start:place])
            start = place + 1
            if ids[place] in self._tokenizer.stop_ids:
                text += self.end_document()
        return text + self._spell(ids[start:])

    def end_document(self) -> str:
        """The text that was held back with a character that is now cut short, less that character."""
        if self.has_ended:
            return ""
        whole, shown = self._tokenizer.decode(self._ids).rstrip("\N{REPLACEMENT CHARACTER}"), "".join(self._shown)
        text = self._show(whole[len(shown) :]) if whole.startswith(shown) else ""  # invalid bytes may part the two
        self._gap = BETWEEN_DOCUMENTS if self._shown else self._gap
        self._documents_left -= 1
        self._start_document()
        return text

    def _start_document(self) -> None:
        self._stream = self._tokenizer.stream()
        self._shown: list[str] = []
        self._ids: list[int] = []

    def _spell(self, ids: list[int]) -> str:
        if self.has_ended:
            return ""
        self._ids += ids
        return self._show(self._stream(ids))

    def _show(self, text: str) -> str:
        if text:
            self._shown.append(text)
            text, self._gap = self._gap + text, ""
        return text
