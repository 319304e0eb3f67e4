"""`LanguageModel.chat`, and fitting a conversation into the context."""

import pytest
from text_models import (
    CHATTING,
    answering,
    byte_tokenizer,
    greedy_by_full_passes,
    random_language_model,
    scripted,
    watch_passes,
)

import nanogpt_gpu as ng
from nanogpt_gpu.generation import Sampling
from nanogpt_gpu.generation.turns import fit_turns

SYSTEM = {"role": "system", "content": "Be brief."}  # 10 tokens with its marker


def conversation(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def test_an_answer_ends_with_its_turn_or_at_the_length(device):
    model = answering("Yes.")
    assert model.chat("Well?") == model.chat(conversation("Well?", "No.", "Sure?"), beams=2) == "Yes."
    assert model.chat("Well?", max_new_tokens=2) == "Ye"


def test_the_space_after_a_plain_formats_colon_is_no_part_of_the_answer(cpu):
    tokenizer = byte_tokenizer().with_template(byte_tokenizer().plain_template)
    model = scripted(tokenizer, [*tokenizer.encode(": Yes."), tokenizer.eos])
    assert model.chat("Well?") == model.chat("Well?", beams=2) == "Yes."


def test_an_answer_continues_the_whole_conversation(cpu):
    model, messages = random_language_model(CHATTING, block_size=64), [SYSTEM, *conversation("One", "Two", "Three")]
    ids, _ = CHATTING.encode_conversation(messages, open_answer=True)
    assert model.chat(messages, 8, temperature=0) == CHATTING.decode(greedy_by_full_passes(model, ids, 8))


@pytest.mark.parametrize(
    ("block_size", "max_new_tokens", "dropped"),
    [(45, 10, 0), (44, 10, 2), (35, 10, 2), (34, 10, 4), (70, 500, 0), (68, 500, 2), (8, 10, 4)],
)
def test_the_fewest_whole_turns_go_and_the_system_message_and_the_question_stay(block_size, max_new_tokens, dropped):
    turns = conversation("a..", "b...", "c..", "d...", "e..")  # 10 tokens a turn, and 5 for the last
    fitted = fit_turns(CHATTING, [SYSTEM, *turns], block_size, max_new_tokens)
    assert fitted.messages == [SYSTEM, *turns[dropped:]]
    assert len(fitted.ids) == 35 - 5 * dropped


def talk(model, questions, reuse_cache):
    contents = []
    for seed, question in enumerate(questions):
        contents.append(question)
        contents.append(
            "".join(model.stream_chat(conversation(*contents), 6, Sampling(), seed, reuse_cache=reuse_cache))
        )
    return contents


def test_reusing_the_cache_changes_no_answer_also_when_turns_are_dropped(device):
    model, questions = random_language_model(CHATTING, block_size=32), ["One", "Two", "Three", "Four", "x" * 40, "Six"]
    assert talk(model, questions, reuse_cache=True) == talk(model, questions, reuse_cache=False)


def test_a_later_turn_runs_only_what_is_new(cpu, monkeypatch):
    passes = watch_passes(monkeypatch)
    talk(answering("Yes."), ["One", "Two"], reuse_cache=True)
    prompts = [CHATTING.decode(ids[0]) for ids in passes if ids.size > 1]
    assert prompts == ["<|user|>One<|assistant|>", "<|endoftext|><|user|>Two<|assistant|>"]


@pytest.mark.parametrize(
    ("messages", "words"),
    [([], "one or more"), (SYSTEM, "a list"), (["Hello"], "A message is like"), ("é", "no token for 'é'")],
)
def test_a_wrong_conversation_is_refused(messages, words, cpu):
    with pytest.raises(ng.UserError, match=words):
        answering("Yes.").chat(messages)
