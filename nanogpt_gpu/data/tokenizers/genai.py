"""The two tokenizers of @genai-fi/nanogpt, restated for the `tokenizers` library."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from nanogpt_gpu.data.tokenizers import Encoded
from nanogpt_gpu.data.tokenizers.chat import ROLES, Piece
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.data.wording import listed
from nanogpt_gpu.errors import UserError

Pair = tuple[str, str]

EOS, BOS, UNKNOWN, PAD = "<eos>", "<bos>", "", "<pad>"
MARKERS = tuple(f"<|{role}_{side}|>" for role in ("user", "assistant", "system") for side in ("start", "end"))
SPECIALS = (EOS, BOS, UNKNOWN, PAD, *MARKERS)
TEMPLATE = (
    "<bos>{% for message in messages %}"
    f"{{% if message['role'] not in {list(ROLES)} %}}{{{{ raise_exception('there is no role ' + message['role']) }}}}"
    "{% endif %}"
    "{{ '<|' + message['role'] + '_start|>' + message['content'] + '<|' + message['role'] + '_end|>' }}"
    "{% endfor %}{{ '<|assistant_start|>' if add_generation_prompt else '<eos>' }}"
)

# Punctuation, symbols, and JavaScript's white space but for the space itself.
_BREAK = r"\p{P}\p{S}\t-\r\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
# A run of one such character; or a word, with the space before it and all but the last of the spaces after it.
PIECE = rf"([{_BREAK}])\1*|(?: (?! ))?[^{_BREAK} ]*(?: (?= ))*"
COMPLETION, CONVERSATIONAL = "completion", "conversational"
LAST_UNIT = "\uffff"  # a later character is two UTF-16 units
LONGEST_TOKEN = 4096


class GenaiTokenizer(LibraryTokenizer):
    """As in the browser, `encode` gives an unknown character the unknown token. A prompt with one is refused."""

    def __init__(
        self, kind: str, vocab: Sequence[str], merges: Iterable[Sequence[str]] = (), mode: str | None = None
    ) -> None:
        """`mode` is the browser's word for what the model was trained on, if that is known."""
        if kind not in ("char", "bpe"):
            raise UserError(f"A genai tokenizer's type is char or bpe, not {kind!r}.")
        self.kind, self.vocab, self.merges = kind, list(vocab), [(a, b) for a, b in merges]
        self.mode = mode
        if max(map(len, self.vocab)) > LONGEST_TOKEN:
            raise UserError(f"A token may have at most {LONGEST_TOKEN:,} characters.")
        ids = {token: i for i, token in enumerate(self.vocab)}
        self._has_markers = all(token in ids for token in (BOS, EOS, *MARKERS))
        super().__init__(
            self._library_json(),
            bos=ids.get(BOS),
            eos=ids.get(EOS),
            stop_ids=[ids["<|assistant_end|>"]] if self._has_markers else [],
            chat_template=TEMPLATE if self._has_markers and mode != COMPLETION else None,
        )

    @classmethod
    def fit(cls, characters: Iterable[str], conversational: bool = False) -> Self:
        """A token for each of `characters`."""
        characters = sorted(set(characters))
        refuse_wide(characters)
        return cls("char", [*SPECIALS, *characters], (), CONVERSATIONAL if conversational else COMPLETION)

    @classmethod
    def fit_bpe(
        cls, texts: Iterable[str], vocab_size: int, characters: Iterable[str], conversational: bool = False
    ) -> Self:
        """Merges learnt from `texts`. There are no bytes to fall back on, so each of `characters` is a token too."""
        from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

        alphabet = sorted(set(characters))
        if vocab_size < (fewest := len(SPECIALS) + len(alphabet)):
            raise UserError(f"A genai BPE has a token for every character, so --vocab-size must be {fewest} or more.")
        library = Tokenizer(models.BPE())
        library.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE), "isolated")
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - len(SPECIALS),
            min_frequency=2,
            initial_alphabet=alphabet,
            max_token_length=LONGEST_TOKEN,
            show_progress=False,
        )
        library.train_from_iterator(texts, trainer)
        learnt = json.loads(library.to_str())["model"]
        vocab = sorted(learnt["vocab"], key=learnt["vocab"].get)
        return cls("bpe", [*SPECIALS, *vocab], learnt["merges"], CONVERSATIONAL if conversational else COMPLETION)

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        return cls(*(description[key] for key in ("kind", "vocab", "merges", "mode")))

    def to_json(self) -> dict[str, Any]:
        return {"type": "genai", **{key: getattr(self, key) for key in ("kind", "vocab", "merges", "mode")}}

    @property
    def plain_template(self) -> str | None:
        return TEMPLATE if self._has_markers else None

    def with_template(self, chat_template: str) -> Self:
        other = super().with_template(chat_template)
        other.mode = CONVERSATIONAL
        return other

    def encode_array(self, text: str) -> np.ndarray:
        self._refuse_unknown("".join(c for c in set(text) if "\ud800" <= c <= "\udfff"))  # these are not text
        return self.encode_texts([text])[0]

    def prompt_ids(self, prompt: str) -> list[int]:
        self._refuse_unknown(prompt)
        return super().prompt_ids(prompt)

    def _encode_pieces(self, conversations: Sequence[list[Piece]]) -> list[Encoded]:
        if self._has_markers:
            conversations = [list(self._as_the_browser_counts(pieces)) for pieces in conversations]
        return super()._encode_pieces(conversations)

    def _as_the_browser_counts(self, pieces: list[Piece]) -> Iterator[Piece]:
        """The loss covers each answer with its end marker, and the end of the conversation."""
        answering = False
        for part, _ in pieces:
            yield part, answering or part == self.eos
            if isinstance(part, int):
                answering = part == self.special_tokens["<|assistant_start|>"]

    def _library_json(self) -> str:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        # Many slots may be empty, and the library wants a name for each.
        names = [token or f"<empty {i}>" for i, token in enumerate(self.vocab)]
        ids = {name: i for i, name in enumerate(names)}
        unknown = next((names[self.vocab.index(t)] for t in (UNKNOWN, "<unk>", PAD) if t in self.vocab), None)
        if unknown is None or len(ids) < len(names):
            raise UserError("A genai vocabulary must hold the unknown token, and no token twice.")
        if not all(token in ids for a, b in self.merges for token in (a, b, a + b)):
            raise UserError("The tokenizer has a merge of tokens that are not in its vocabulary.")
        library = Tokenizer(models.BPE(ids, _live(self.merges) if self.kind == "bpe" else [], unk_token=unknown))
        if self.kind == "char":
            library.normalizer = normalizers.Replace(Regex(r"[\x{10000}-\x{10ffff}]"), 2 * LAST_UNIT)
        library.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE), "isolated")
        library.decoder = decoders.Sequence([decoders.Replace(Regex(r"\A<empty \d+>\z"), ""), decoders.Fuse()])
        library.add_special_tokens([name for name in names if name in SPECIALS or name == unknown])
        return str(library.to_str())


def refuse_wide(characters: Iterable[str]) -> None:
    if wide := [character for character in characters if character > LAST_UNIT]:
        raise UserError(
            f"The char tokenizer of @genai-fi/nanogpt cannot spell {listed(map(repr, wide))}, as it splits text into "
            "UTF-16 units. Train with --tokenizer bpe."
        )


def _live(merges: Sequence[Pair]) -> list[Pair]:
    """The merges that can ever apply, so that both programs agree.

    The browser passes over the list once, while the library goes back to an earlier merge whenever that has
    become possible. They are the same if each token has one maker, which comes before all its uses.
    """
    makers = Counter(a + b for a, b in merges)
    made: set[str] = set()
    ranks: dict[Pair, int] = {}
    for a, b in merges:
        if a + b in made or not all(len(part) == 1 or part in made for part in (a, b)):
            continue
        if makers[a + b] == 1 or _merged(a + b, ranks) == [a, b]:
            made.add(a + b)
            ranks[a, b] = len(ranks)
    return list(ranks)


def _merged(text: str, ranks: Mapping[Pair, int]) -> list[str]:
    parts = list(text)
    while possible := [(ranks[pair], i) for i, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, i = min(possible)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts
