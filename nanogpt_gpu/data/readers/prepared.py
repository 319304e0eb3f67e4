"""nanoGPT's prepared data: train.bin and val.bin, with meta.pkl or else in GPT-2's tokens."""

import io
import pickle
import pickletools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NoReturn

import numpy as np

from nanogpt_gpu.data.progress import progress_bar
from nanogpt_gpu.data.readers import limits
from nanogpt_gpu.data.source import Source
from nanogpt_gpu.data.spool import Spool
from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import END
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.data.tokens import Tokens
from nanogpt_gpu.errors import UserError

NAMES, ID = ("train.bin", "val.bin"), np.dtype("<u2")
GPT2 = "openai-community/gpt2"


def prepared_files(path: Path) -> list[Path]:
    """Those of a prepared folder, or the one that `path` names."""
    files = [path] if path.name in NAMES else [path / name for name in NAMES] if path.is_dir() else []
    return [file for file in files if file.is_file()]


def read_prepared(source: Source, files: list[Path]) -> None:
    for file in files:
        if (size := file.stat().st_size) % ID.itemsize or not size:
            raise UserError(f"{file} is empty or cut short: it should hold 16-bit ids. Run its prepare.py again.")
    meta = files[0].with_name("meta.pkl")
    tokenizer = _characters(meta) if meta.exists() else _gpt2(meta)
    source.notes.append(f"Took the ids as {'the characters of meta.pkl' if meta.exists() else 'the tokens of GPT-2'}.")
    source.prepared = [Tokens(Spool(file.open("rb", buffering=0)), ID, tokenizer) for file in files]
    with progress_bar("Reading", sum(map(len, source.prepared)), "tokens") as bar:
        for file, tokens in zip(files, source.prepared, strict=True):
            source.hash.update(str(len(tokens)).encode())
            for ids in tokens.stretches():
                if ids.max() >= tokenizer.vocab_size:
                    raise UserError(
                        f"{file} holds the id {ids.max()}, but its vocabulary has {tokenizer.vocab_size:,} tokens. "
                        "Run its prepare.py again."
                    )
                source.hash.update(ids.data)
                source.bytes += int(np.bincount(ids, minlength=tokenizer.vocab_size) @ tokenizer.token_bytes)
                bar.update(len(ids))
    source.characters = source.bytes  # near enough for GPT-2's tokens, which are not decoded to count them
    if isinstance(tokenizer, CharTokenizer):
        source.alphabet, source.characters = frozenset(tokenizer.characters), sum(map(len, source.prepared))
        source.hash.update(tokenizer.characters.encode(errors="replace"))


def same_vocabulary(one: Tokenizer, other: Tokenizer) -> bool:
    ids = range(other.vocab_size)
    return one is other or (one.vocab_size == other.vocab_size and one.decode(ids) == other.decode(ids))


def with_tokenizer(parts: Sequence[Tokens], tokenizer: Tokenizer, start: int = 0, end: int | None = None) -> Tokens:
    """The parts joined, from `start` up to `end`, for a tokenizer with the same vocabulary."""
    if len(parts) == 1 and (start, end) == (0, None):
        return replace(parts[0], tokenizer=tokenizer)
    spool, end = Spool(), sum(map(len, parts)) if end is None else end
    for ids in (ids for tokens in parts for ids in tokens.stretches()):
        spool.append(ids[max(0, start) : max(0, end)].tobytes())
        start, end = start - len(ids), end - len(ids)
    return Tokens(spool, ID, tokenizer)


def as_text(name: str, parts: Sequence[Tokens]) -> Source:
    """What the ids spell, for another tokenizer to read."""
    tokenizer, source = parts[0].tokenizer, Source(name)

    def runs() -> Iterator[tuple[int, str]]:
        """Text, with the number of its document."""
        document, decode = 0, tokenizer.stream()
        for ids in (ids for tokens in parts for ids in tokens.stretches()):
            for run in np.split(ids, np.flatnonzero(ids == tokenizer.eos)):
                ends = int(len(run) and run[0] == tokenizer.eos)
                document += ends
                yield document, decode(run[ends:].tolist())

    with source.adding():
        for _, texts in groupby(runs(), lambda run: run[0]):
            source.add_text(text for _, text in texts)
    if not source.documents:
        raise UserError(f"{name} is empty: there is no text in it.")
    return source


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _characters(meta: Path) -> CharTokenizer:
    try:
        if meta.stat().st_size > limits.PICKLE:
            raise ValueError(f"it is larger than {limits.PICKLE:,} bytes")
        data = meta.read_bytes()
        # The unpickler allocates for whatever place in its memo a file names.
        if any("PUT" in code.name and place > len(data) for code, place, _ in pickletools.genops(data)):  # type: ignore[operator]
            raise ValueError("it is damaged")
        spelling = _DataOnly(io.BytesIO(data)).load()["itos"]
        characters = [spelling[i] for i in range(len(spelling))]
        if not all(isinstance(character, str) and len(character) == 1 for character in characters):
            raise ValueError("its tokens are not single characters")
        return CharTokenizer("".join(characters))
    except Exception as error:  # a damaged pickle raises anything
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{meta} is not a vocabulary of nanoGPT's: {reason}. Train on the text itself.") from None


def _gpt2(meta: Path) -> LibraryTokenizer:
    from huggingface_hub import hf_hub_download

    try:
        description = Path(hf_hub_download(GPT2, "tokenizer.json")).read_text("utf-8")
    except Exception as error:  # the hub's errors depend on its version and its HTTP library
        raise UserError(
            f"There is no {meta}, so the ids are GPT-2's, but its tokenizer could not be fetched from {GPT2} on the "
            f"Hugging Face hub ({type(error).__name__}). Connect once, and it is kept; or train on the text itself."
        ) from None
    tokenizer = LibraryTokenizer(description)
    tokenizer.set_markers(None, tokenizer.special_tokens[END], ())
    return tokenizer
