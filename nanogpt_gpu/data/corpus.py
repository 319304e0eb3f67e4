"""From what was read to the tokens that are trained on and scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from nanogpt_gpu.data.baseline import letter_count_bits_per_byte
from nanogpt_gpu.data.progress import progress_bar
from nanogpt_gpu.data.readers import read
from nanogpt_gpu.data.readers.prepared import as_text, same_vocabulary, with_tokenizer
from nanogpt_gpu.data.source import Source
from nanogpt_gpu.data.split import Part, apart_from, in_order, share_also_trained_on, split, training_length
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import BARE_TEMPLATE, CHAT_TOKENS, END
from nanogpt_gpu.data.tokenizers.genai import GenaiTokenizer
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.data.tokenizing import tokenize_part
from nanogpt_gpu.data.tokens import Tokens
from nanogpt_gpu.data.wording import counted, listed
from nanogpt_gpu.errors import UserError

__all__ = ["Corpus", "Source", "Tokens", "read", "tokenize", "tokenize_all"]

# BPE is trained on at most so many bytes, and so many in distinct words, for each of which the library takes 100 bytes
# of memory. In a script without spaces nearly every "word" is distinct. The share is judged from the first characters.
BPE_SAMPLE, BPE_DISTINCT, PROBED = 10_000_000, 4_000_000, 200_000
BPE_VOCAB_SIZE, LARGEST_VOCAB_SIZE = 4096, 1 << 20  # the library takes memory for all that is asked for
RARE_SHARE = 0.001  # of a training text, that may be left out because the tokenizer does not know it


@dataclass(frozen=True, eq=False)
class Corpus:
    tokenizer: Tokenizer  # for the model to keep: one that was given may have gained a chat format
    training: Tokens
    held_out: Tokens
    description: str
    notes: list[str]  # on text that both parts hold, and what was done to fit it to a given tokenizer

    @cached_property
    def baseline_bits_per_byte(self) -> float:
        return letter_count_bits_per_byte(self.training, self.held_out)


def tokenize(
    source: Source,
    held_out: Source | None,
    tokenizer: Tokenizer | Literal["char", "bpe"] | Path,
    vocab_size: int | None = None,
    *,
    genai: bool = False,
) -> Corpus:
    """Split `source`, unless `held_out` is given, and tokenize both parts.

    With `genai`, a new tokenizer is of the kind that @genai-fi/nanogpt reads.
    """
    if isinstance(tokenizer, Path):
        tokenizer = LibraryTokenizer.from_folder(tokenizer)
    if vocab_size is not None and tokenizer != "bpe":
        raise UserError("--vocab-size is for `--tokenizer bpe`: any other tokenizer has its own size. Leave it out.")
    if (vocab_size or 0) > LARGEST_VOCAB_SIZE:
        raise UserError(f"--vocab-size must be at most {LARGEST_VOCAB_SIZE:,}, not {vocab_size:,}.")
    if held_out and len(held_out.prepared) > 1:
        raise UserError(f"--val-data {held_out.name} would hold out its train.bin too. Name its val.bin.")
    if source.prepared:
        if isinstance(tokenizer, Tokenizer) and same_vocabulary(tokenizer, source.prepared[0].tokenizer):
            return _prepared(source, held_out, tokenizer)
        source, *others = (as_text(source.name, [tokens]) for tokens in source.prepared)
        held_out = held_out or next(iter(others), None)
    if held_out and held_out.prepared:
        held_out = as_text(held_out.name, held_out.prepared)

    parts = (apart_from(source, held_out), in_order(held_out)) if held_out else split(source)
    sources = [source, held_out] if held_out else [source]
    notes: list[str] = []
    left_out = ""
    if isinstance(tokenizer, Tokenizer):
        left_out = _rare_unknowns(sources, tokenizer, notes)
    else:
        tokenizer = _new_tokenizer(tokenizer, sources, parts[0], vocab_size or BPE_VOCAB_SIZE, genai)
    used = _able_to_read(sources, tokenizer)
    if used is not tokenizer and tokenizer.plain_template:
        tokenizer = used
        if not isinstance(tokenizer, GenaiTokenizer):  # which always has the browser's markers
            notes.append("The tokenizer has no chat format, so turns start with `User:` and `Assistant:`.")
    elif used is not tokenizer:
        notes.append("The tokenizer cannot mark turns, so each is a line of text, and `chat` will not work.")
    notes += _notes_on_overlap(*parts)
    training, scored = (tokenize_part(part, used, left_out) for part in parts)

    kind = "conversation" if source.is_conversation.all() else "document"
    amount = counted(source.characters, "character")
    if source.documents > 1:
        amount += f" in {counted(source.documents, kind)}"
    share = f"{parts[1].characters / source.characters:.0%}" if source.documents > 1 else "last 10%"
    return _corpus(source, amount, held_out.name if held_out else share, tokenizer, training, scored, notes)


def tokenize_all(source: Source, tokenizer: Tokenizer) -> Tokens:
    """All of `source`, in its own order, to be scored."""
    if source.prepared and same_vocabulary(tokenizer, source.prepared[0].tokenizer):
        tokens = with_tokenizer(source.prepared, tokenizer)
    else:
        source = as_text(source.name, source.prepared) if source.prepared else source
        if unknown := tokenizer.unknown(sorted(source.alphabet)):
            raise _no_token_for(unknown, source.name)
        tokens = tokenize_part(in_order(source), _able_to_read([source], tokenizer))
    if not tokens.targets:
        raise UserError(f"{source.name} is too short to score: it needs at least two tokens.")
    return tokens


def bpe_sample(training: Part) -> Iterator[str]:
    """What BPE is trained on. The library counts its words as they come, which is most of its work."""
    start = ""
    for text in training.sample(training.characters):
        if len(start := f"{start} {text}") > PROBED:
            break
    distinct_share = sum(map(len, set(start.split()))) / max(1, len(start))
    size = BPE_SAMPLE / max(1, distinct_share * BPE_SAMPLE / BPE_DISTINCT)
    characters = min(training.characters, int(size * training.source.characters / training.source.bytes))
    with progress_bar("Learning a vocabulary", characters, "characters") as bar:
        for text in training.sample(characters):
            bar.update(min(len(text), characters - bar.n))
            yield text


def _notes_on_overlap(training: Part, held_out: Part) -> Iterator[str]:
    if held_out.source is not training.source and (shared := training.source.documents - len(training.documents)):
        yield f"What {held_out.source.name} holds too is not trained on: {counted(shared, 'document')}."
    if (share := share_also_trained_on(training, held_out)) >= 0.01:
        yield f"{share:.0%} of the held-out text is also trained on, so new text will score worse than it does."


def _new_tokenizer(kind: str, sources: list[Source], training: Part, vocab_size: int, genai: bool) -> Tokenizer:
    characters = "".join(character for source in sources for character in source.alphabet)
    conversational = any(source.has_conversations for source in sources)
    if genai and kind == "bpe":
        return GenaiTokenizer.fit_bpe(bpe_sample(training), vocab_size, characters, conversational)
    if genai:
        return GenaiTokenizer.fit(characters, conversational)
    special_tokens = CHAT_TOKENS if conversational else (END,) if training.source.documents > 1 else ()
    if kind == "bpe":
        return LibraryTokenizer.train(bpe_sample(training), vocab_size, special_tokens)
    return CharTokenizer.fit(characters, special_tokens)


def _able_to_read(sources: list[Source], tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer`, or where there are conversations and it has no format for them, a copy that has."""
    if tokenizer.has_chat or not any(source.has_conversations for source in sources):
        return tokenizer
    return tokenizer.with_template(tokenizer.plain_template or BARE_TEMPLATE)


def _rare_unknowns(sources: list[Source], tokenizer: Tokenizer, notes: list[str]) -> str:
    """The characters that the tokenizer lacks, if they are too few to be worth stopping for."""
    unknown = tokenizer.unknown(sorted(set().union(*(source.alphabet for source in sources))))
    if not unknown:
        return ""
    found, without = 0, dict.fromkeys(map(ord, unknown))
    for source in sources:
        most = found + RARE_SHARE * source.characters
        for text in in_order(source).sample(source.characters):
            found += len(text) - len(text.translate(without))
            if found > most:
                raise _no_token_for(unknown, source.name)
    notes.append(
        f"Left out {counted(found, 'character')} that the model has no token for: {listed(map(repr, unknown))}."
    )
    return "".join(unknown)


def _no_token_for(unknown: list[str], name: str) -> UserError:
    return UserError(
        f"The model has no token for {listed(map(repr, unknown))}, found in {name}: its training text had none. "
        "Leave them out, or use a model trained with `--tokenizer bpe`, which reads any text."
    )


def _prepared(source: Source, held_out: Source | None, tokenizer: Tokenizer) -> Corpus:
    training, *others = (with_tokenizer([tokens], tokenizer) for tokens in source.prepared)
    if held_out:
        which, scored = held_out.name, tokenize_all(held_out, tokenizer)
    elif others:
        which, scored = "val.bin", others[0]
    else:
        cut = training_length(len(training))
        which, scored = "last 10%", with_tokenizer(source.prepared, tokenizer, cut)
        training = with_tokenizer(source.prepared, tokenizer, 0, cut)
    return _corpus(source, "prepared by nanoGPT", which, tokenizer, training, scored, [])


def _corpus(
    source: Source, amount: str, which: str, tokenizer: Tokenizer, training: Tokens, held_out: Tokens, notes: list[str]
) -> Corpus:
    if not training.targets or not held_out.targets:
        raise UserError(f"{source.name} is too short to train on a part and hold out another. Give more text.")
    if isinstance(tokenizer, CharTokenizer) and not source.prepared:
        vocabulary = f"{len(tokenizer.characters):,} distinct"
    else:
        vocabulary = f"{len(training) + len(held_out):,} tokens from a vocabulary of {tokenizer.vocab_size:,}"
    return Corpus(tokenizer, training, held_out, f"{source.name}: {amount}, {vocabulary}, {which} held out", notes)
