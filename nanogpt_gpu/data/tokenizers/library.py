"""Byte-level BPE, and anyone's tokenizer.json, through the `tokenizers` library."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import numpy as np

from nanogpt_gpu.data.tokenizers import Encoded, Tokenizer
from nanogpt_gpu.data.tokenizers.chat import END, PLAIN_TEMPLATE, Conversation, Piece, own_template
from nanogpt_gpu.errors import UserError

USUAL_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>")  # for a tokenizer.json that comes without a config
FALLBACK_BYTE = re.compile("<0x[0-9A-F]{2}>")


class LibraryTokenizer(Tokenizer):
    def __init__(
        self,
        tokenizer_json: str,
        *,
        bos: int | None = None,
        eos: int | None = None,
        stop_ids: Iterable[int] = (),
        chat_template: str | None = None,
    ) -> None:
        import tokenizers

        try:
            self._library = library = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises nothing more exact
            raise UserError(f"This is not a tokenizer.json that the `tokenizers` library reads: {error}.") from None
        self.tokenizer_json, self.chat_template = tokenizer_json, chat_template
        self._added = library.get_added_tokens_decoder()
        self._size = max(library.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        self.special_tokens = {token.content: i for i, token in self._added.items() if token.special}
        self.set_markers(bos, eos, stop_ids)

        if type(library.model).__name__ == "Unigram":  # its vocabulary holds the special tokens, as its likeliest
            description = json.loads(tokenizer_json)
            for entry in description["model"]["vocab"]:
                entry[1] -= 1e6 * (entry[0] in self.special_tokens)
            self._library = library = tokenizers.Tokenizer.from_str(json.dumps(description))
        library.no_truncation()
        library.no_padding()
        library.encode_special_tokens = True  # which means: as any other text
        self._is_known: dict[str, bool] = {}
        # With that setting a conversation's markers cannot be spelt. This token takes their places, and parts the
        # text around it exactly as they would.
        self._stand_in = f"<{uuid4().hex}>"
        library.add_tokens([tokenizers.AddedToken(self._stand_in, normalized=False)])
        self._stand_in_id = library.encode(self._stand_in, add_special_tokens=False).ids[0]
        framed = library.encode(self._stand_in).ids
        self._leading: list[int] = framed[: framed.index(self._stand_in_id)]  # Llama's bos, for one
        library.post_processor = None

    def set_markers(self, bos: int | None, eos: int | None, stop_ids: Iterable[int]) -> None:
        self.bos, self.eos = bos, eos
        self.stop_ids = frozenset(self._checked(i for i in (eos, *stop_ids) if i is not None))
        self._checked([bos or 0])

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = ()) -> Self:
        """Byte-level BPE as in GPT-2. A short text may give fewer tokens than `vocab_size`."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if vocab_size < (fewest := len(alphabet) + len(special_tokens)):
            raise UserError(f"BPE has a token for every byte, so --vocab-size must be {fewest} or more.")
        library = Tokenizer(models.BPE())
        library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=list(special_tokens),
            initial_alphabet=alphabet,
            show_progress=False,
        )
        library.train_from_iterator(texts, trainer)
        eos = special_tokens.index(END) if END in special_tokens else None
        return cls(library.to_str(), eos=eos, chat_template=own_template(special_tokens))

    @classmethod
    def from_folder(cls, path: str | Path) -> Self:
        """The tokenizer of a Hugging Face folder. `path` may also name a tokenizer.json, under any name."""
        file = Path(path) / "tokenizer.json" if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise UserError(f"There is no tokenizer at {file}. Name a tokenizer.json, or a folder that holds one.")

        def beside(name: str) -> str:
            other = file.with_name(name)
            return other.read_text("utf-8-sig") if file.name == "tokenizer.json" and other.is_file() else ""

        try:
            names = json.loads(beside("special_tokens_map.json") or "{}")
            config = names | json.loads(beside("tokenizer_config.json") or "{}")
            generation = json.loads(beside("generation_config.json") or "{}")
            template = beside("chat_template.jinja") or config.get("chat_template")
            if isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}.get("default")
            tokenizer = cls(file.read_text("utf-8-sig"), chat_template=template)
            starts, ends = (tokenizer._ids_of(marker, config, generation) for marker in ("bos_token", "eos_token"))
            if not config and not generation:
                ends = [tokenizer.special_tokens[token] for token in USUAL_ENDS if token in tokenizer.special_tokens]
            tokenizer.set_markers(next(iter(starts), None), next(iter(ends), None), ends)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UserError(f"Cannot read the tokenizer at {path}. {str(error).rstrip('.')}.") from None
        return tokenizer

    def _ids_of(self, marker: str, config: Mapping[str, Any], generation: Mapping[str, Any]) -> list[int]:
        """The tokenizer's config spells a marker, and the generation config gives one id or several."""
        token, ids = config.get(marker), generation.get(f"{marker}_id")
        spelling = token["content"] if isinstance(token, dict) else token
        found = [self._library.token_to_id(spelling) if spelling else None, *(ids if isinstance(ids, list) else [ids])]
        return [i for i in found if i is not None and 0 <= i < self.vocab_size]

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        markers = {key: description[key] for key in ("bos", "eos", "stop_ids", "chat_template")}
        return cls(description["tokenizer_json"], **markers)

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "library",
            "tokenizer_json": self.tokenizer_json,
            "bos": self.bos,
            "eos": self.eos,
            "stop_ids": sorted(self.stop_ids),
            "chat_template": self.chat_template,
        }

    @property
    def vocab_size(self) -> int:
        return int(self._size)

    def unknown(self, characters: Iterable[str]) -> list[str]:
        """The library would drop these, or write its unknown token, and say nothing."""
        characters = list(characters)
        self._is_known |= {c: self._knows(c) for c in characters if c not in self._is_known}
        return [character for character in characters if not self._is_known[character]]

    def _knows(self, character: str) -> bool:
        library = self._library
        if "\ud800" <= character <= "\udfff":
            return False
        if type(library.model).__name__ == "WordLevel":  # it has no tokens for single characters
            return True
        text = library.normalizer.normalize_str(character) if library.normalizer else character
        if library.pre_tokenizer:
            text = "".join(word for word, _ in library.pre_tokenizer.pre_tokenize_str(text))
        try:
            found = [library.model.tokenize(symbol) for symbol in text]
        except Exception:  # it names an unknown token that it does not have
            return False
        return all(tokens and library.id_to_token(tokens[0].id) not in self.special_tokens for tokens in found)

    def encode_array(self, text: str) -> np.ndarray:
        self._refuse_unknown(text)
        return np.array(self._library.encode(text).ids, np.int32)

    def encode_texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(encoding.ids, np.int32) for encoding in self._library.encode_batch_fast(texts)]

    def encode_conversations(self, conversations: Sequence[Conversation]) -> list[Encoded]:
        return self._encode_pieces([self._template.pieces(messages, False) for messages in conversations])

    @property
    def plain_template(self) -> str | None:
        if self.eos not in self.special_tokens.values():
            return None
        return "{{ bos_token }}" * (self._leading == [self.bos]) + PLAIN_TEMPLATE

    def prompt_ids(self, prompt: str) -> list[int]:
        return self._leading + self.encode(prompt) or self.start_ids()

    def _encode_pieces(self, conversations: Sequence[list[Piece]]) -> list[Encoded]:
        """Each conversation is encoded whole, as transformers does it, so a token may span two pieces."""
        texts = [self._spelt(pieces) for pieces in conversations]
        encodings = self._library.encode_batch(["".join(parts) for parts in texts])
        encoded = []
        for pieces, parts, encoding in zip(conversations, texts, encodings, strict=True):
            markers = (part for part, _ in pieces if isinstance(part, int))
            ids = [next(markers) if i == self._stand_in_id else i for i in encoding.ids]
            mask: list[bool] = []
            end = 0
            for part, (_, counted) in zip(parts, pieces, strict=True):
                end += len(part)
                mask += [counted] * (_tokens_up_to(encoding, end) - len(mask))
            encoded.append((ids, mask))
        return encoded

    def _spelt(self, pieces: list[Piece]) -> list[str]:
        parts = [part if isinstance(part, str) else self._stand_in for part, _ in pieces]
        for place, (part, _) in enumerate(pieces):
            if isinstance(part, int):  # a special token may swallow the white space beside it
                if self._added[part].lstrip and place:
                    parts[place - 1] = parts[place - 1].rstrip()
                if self._added[part].rstrip and place + 1 < len(parts):
                    parts[place + 1] = parts[place + 1].lstrip()
        return parts

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._library.decode(self._checked(ids), skip_special_tokens=False))

    def stream(self) -> Callable[[Sequence[int]], str]:
        from tokenizers.decoders import DecodeStream

        decoder = DecodeStream(skip_special_tokens=False)

        def step(token: int) -> str:
            nonlocal decoder
            try:
                return decoder.step(self._library, token) or ""
            except Exception:  # a bad byte spoils a whole run of fallback bytes, also those already shown
                decoder = DecodeStream([token], skip_special_tokens=False)
                return "\ufffd" + step(token)

        # A model may have more rows than its tokenizer has tokens, and those spell nothing.
        return lambda ids: "".join(step(int(i)) for i in ids if i < self.vocab_size)

    def _spelt_bytes(self) -> list[int]:
        library = self._library
        tokens = [library.id_to_token(i) or "" for i in range(self.vocab_size)]
        if "ByteLevel" in str(library.decoder):  # each byte is written as one character
            return [len(token.encode() if i in self._added else token) for i, token in enumerate(tokens)]
        # Decoders treat a text's first token differently, so each is measured as the second.
        once, twice = (library.decode_batch([[i] * n for i in range(len(tokens))], False) for n in (1, 2))
        return [
            1 if FALLBACK_BYTE.fullmatch(token) else len(two.encode()) - len(one.encode())
            for token, one, two in zip(tokens, once, twice, strict=True)
        ]


def _tokens_up_to(encoding: Any, character: int) -> int:
    """How many tokens end at or before this place in the text."""
    return bisect_right(range(len(encoding)), character, key=lambda token: encoding.token_to_chars(token)[1])
