"""Small language models for the tests of generation: random ones, and ones that say what they are told to."""

from dataclasses import replace
from itertools import pairwise
from string import printable

import numpy as np
from support import CONFIG, random_model

import nanogpt_gpu as ng
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import CHAT_TOKENS, END
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer
from nanogpt_gpu.generation import LanguageModel

LETTERS = CharTokenizer("abcdefghijklmnopqrs")
LETTERS_AND_END = CharTokenizer("abcdefghijklmnopqr", [END])
CHATTING = CharTokenizer(printable + "\x1b\x07\x9b", CHAT_TOKENS)


def byte_tokenizer():
    """One token for each byte, so that every character past ASCII is split."""
    return LibraryTokenizer.train([""], 257, [END])


def random_language_model(tokenizer=LETTERS, packed=False, device=None, **shape):
    config = replace(CONFIG, **{"vocab_size": tokenizer.vocab_size, **shape})
    return LanguageModel(random_model(packed, config, device), tokenizer)


def scripted(tokenizer, *chains, block_size=64):
    """A model that follows each id in a chain with the next one, and chooses evenly where the chains part."""
    config = replace(CONFIG, vocab_size=tokenizer.vocab_size, block_size=block_size)
    weights = {name: np.zeros(shape, np.float32) for name, shape in config.weight_shapes().items()}
    features = {}
    for token, following in (pair for chain in chains for pair in pairwise(chain)):
        feature = features.setdefault(token, len(features))
        weights["embedding"][token, feature], weights["head"][feature, following] = 1, 20
    return LanguageModel(ng.GPT(config, weights), tokenizer)


def answering(answer, block_size=64):
    """A chat model with one answer, in which no character may come twice."""
    chain = [CHATTING.special_tokens["<|assistant|>"], *CHATTING.encode(answer), CHATTING.eos]
    return scripted(CHATTING, chain, block_size=block_size)


def whole_texts(stream):
    return ["".join(sample) for sample in zip(*stream, strict=True)]


def watch_passes(monkeypatch):
    """A list that gets the token ids (B, T) of each pass through any GPT on NumPy."""
    passes, call = [], ng.GPT.__call__

    def watched(gpt, tokens, *args, **kwargs):
        passes.append(tokens.numpy())
        return call(gpt, tokens, *args, **kwargs)

    monkeypatch.setattr(ng.GPT, "__call__", watched)
    return passes


def log_probabilities(model, kept):
    """Of the token after each row of `kept`, by a full pass with no cache."""
    logits = model.logits(kept).numpy()[:, -1, : model.tokenizer.vocab_size].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def in_view(model, prompt, new):
    """What the model sees after `prompt` and the tokens `new`, as the later half is kept of a full context."""
    size = model.gpt.config.block_size
    kept = prompt[-size:]
    for token in new:
        kept = [*kept, token] if len(kept) < size else [*kept, token][-(size // 2) :]
    return kept


def greedy_by_full_passes(model, prompt, count):
    new = []
    for _ in range(count):
        new.append(int(log_probabilities(model, [in_view(model, prompt, new)]).argmax()))
    return new
