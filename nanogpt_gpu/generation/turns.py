"""Fitting a conversation into a model's context."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from nanogpt_gpu.data.tokenizers import Tokenizer
from nanogpt_gpu.errors import UserError

Messages: TypeAlias = Sequence[Mapping[str, str]]


class Fitted(NamedTuple):
    messages: list[Mapping[str, str]]
    ids: list[int]  # up to the answer's opening marker


def fit_turns(tokenizer: Tokenizer, messages: Messages, block_size: int, max_new_tokens: int) -> Fitted:
    """`messages` less the fewest of their oldest turns that leave room for the answer, or else half of the context.

    A turn starts at a user's message. The system messages at the start stay, and so does the last turn.
    """
    if not isinstance(messages, Sequence) or not messages:
        raise UserError('A conversation is a list of one or more messages, like {"role": "user", "content": "Hello"}.')
    room = block_size - min(max_new_tokens, block_size // 2)

    def fitted(kept: Messages) -> Fitted:
        return Fitted(list(kept), tokenizer.encode_conversation(kept, open_answer=True)[0])

    whole = fitted(messages)
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if len(whole.ids) <= room or not starts:
        return whole
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    dropped = bisect_left(starts[:-1], True, key=lambda start: len(fitted([*system, *messages[start:]]).ids) <= room)
    return fitted([*system, *messages[starts[dropped] :]])
