"""From documents to a corpus of tokens, and from tokens to batches."""

import json
import math
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nanogpt_gpu as ng
from nanogpt_gpu.data import corpus as corpus_module
from nanogpt_gpu.data import source as source_module
from nanogpt_gpu.data import spool
from nanogpt_gpu.data.batches import IGNORED, scoring_batches, training_batches
from nanogpt_gpu.data.corpus import Source, Tokens, read, tokenize, tokenize_all
from nanogpt_gpu.data.split import in_order
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.data.tokenizers.chat import CHAT_TOKENS, END
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer

NUMBERS = CharTokenizer("".join(map(chr, range(0x4E00, 0x6E00))), CHAT_TOKENS)  # a character for every place


def source_of(*documents):
    source = Source("the text")
    with source.adding():
        for document in documents:
            if isinstance(document, str):
                source.add_text([document])
            else:
                roles = ("user", "assistant")
                source.add_conversation([{"role": roles[i % 2], "content": text} for i, text in enumerate(document)])
    return source


def spelt(tokens):
    return tokens.tokenizer.decode(tokens.ids)


def words(count, vocabulary=("the", "cat's", "sat,", " on", "é", "12", "mats.\n", "\n\n", "\t")):
    return " ".join(np.random.default_rng(0).choice(vocabulary, count))


def counting(length) -> Tokens:
    return tokenize_all(source_of(NUMBERS.characters[:length]), NUMBERS)


def conversations(lengths) -> Tokens:
    """Of turns with these lengths, in which no character comes twice."""
    letters = iter(NUMBERS.characters)
    return tokenize_all(source_of(*(["".join(islice(letters, n)) for n in turns] for turns in lengths)), NUMBERS)


turn_lengths = st.lists(st.lists(st.integers(1, 12), min_size=2, max_size=5), min_size=1, max_size=12)


# The split


@pytest.mark.parametrize("count", [10, 30_000])
def test_a_single_text_has_only_its_characters_and_holds_out_its_last_tenth(count):
    text = words(count)
    corpus, cut = tokenize(source_of(text), None, "char"), int(len(text) * 0.9)
    assert corpus.tokenizer.to_json() == {"type": "char", "characters": "".join(sorted(set(text)))}
    assert (spelt(corpus.training), spelt(corpus.held_out), corpus.training.counted) == (text[:cut], text[cut:], None)
    assert corpus.description == f"the text: {len(text):,} characters, {len(set(text))} distinct, last 10% held out"


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_records_are_shuffled_kept_whole_and_parted_by_a_token_that_text_cannot_spell(kind):
    records = [f"record {n:03} {END}" for n in range(200)]
    corpus = tokenize(source_of(*records), None, kind)
    parts = []
    for tokens in corpus.training, corpus.held_out:
        first, *runs, last = np.split(tokens.ids, 1 + np.flatnonzero(tokens.ids == corpus.tokenizer.eos))
        assert (len(first), len(last)) == (1, 0)
        parts.append([corpus.tokenizer.decode(run[:-1]) for run in runs])
    assert sorted(parts[0] + parts[1]) == records and len(parts[1]) == 20
    assert min(parts[1]) < records[50] and max(parts[1]) > records[150]
    assert (tokenize(source_of(*records), None, kind).held_out.ids == corpus.held_out.ids).all()


@given(st.lists(st.integers(50, 60) | st.integers(50, 5000), min_size=2, max_size=40))
def test_documents_of_any_sizes_hold_out_about_a_tenth_and_lose_nothing(lengths):
    texts = [letter * length for letter, length in zip(NUMBERS.characters, lengths, strict=False)]
    corpus = tokenize(source_of(*texts), None, "char")
    training, held_out = (spelt(tokens).replace(END, "") for tokens in (corpus.training, corpus.held_out))
    assert Counter(training + held_out) == Counter("".join(texts))
    # A document that is held out whole is at most 10%, and the nearer end is taken. A cut rounds to a character.
    assert abs(len(held_out) - 0.1 * sum(lengths)) <= 0.05 * sum(lengths) + len(lengths)


def test_held_out_data_is_covered_by_the_characters_and_not_seen_by_bpe():
    training, held_out = source_of("abab " * 100), source_of("xyxy " * 100)
    corpus = tokenize(training, held_out, "char")
    assert (spelt(corpus.training), spelt(corpus.held_out)) == ("abab " * 100, "xyxy " * 100)
    for corpus in tokenize(training, held_out, "bpe"), tokenize(source_of("abab " * 90 + "xyxy " * 10), None, "bpe"):
        assert [len(corpus.tokenizer.encode(word)) for word in ("abab", "xyxy")] == [1, 4]


def test_a_held_out_file_inside_the_training_folder_is_not_trained_on(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name * 9)
    corpus = tokenize(read([tmp_path]), read([tmp_path / "b"]), "char")
    assert set(spelt(corpus.training).replace(END, "")) == {"a", "c"}
    assert "is not trained on" in corpus.notes[0]


def test_a_held_out_record_is_not_trained_on_unless_nothing_else_is_left():
    corpus = tokenize(source_of("a a", "bb", "cc", "bb"), source_of("bb", "a\na", "dd"), "char")
    assert spelt(corpus.training) == f"{END}cc{END}" and "3 documents" in corpus.notes[0]
    assert "100% of the held-out text is also" in tokenize(source_of("abc"), source_of("abc"), "char").notes[0]


@pytest.mark.parametrize(("distinct", "copies"), [(20, 2), (20, 3), (200, 10)])
def test_copies_of_a_document_stay_on_one_side(distinct, copies):
    records = [f"record{' ' * (n % 2)}{i:03}" for n in range(copies) for i in range(distinct)]
    corpus = tokenize(source_of(*records), None, "char")
    training, held_out = (spelt(x).replace(" ", "").split(END)[1:-1] for x in (corpus.training, corpus.held_out))
    assert (len(training), len(held_out)) == (0.9 * len(records), 0.1 * len(records))
    assert not set(training) & set(held_out) and not corpus.notes


def test_a_few_documents_that_are_repeated_often_are_all_learnt_and_the_score_is_called_too_good():
    corpus = tokenize(source_of(*[["Who?", name] for name in "abcde"] * 50), None, "char")
    assert set("abcde") <= set(corpus.tokenizer.decode(corpus.training.ids[corpus.training.counted]).split(END))
    assert corpus.notes == ["100% of the held-out text is also trained on, so new text will score worse than it does."]


def test_a_vocabulary_that_the_library_would_abort_on_is_refused():
    with pytest.raises(ng.UserError, match="--vocab-size must be at most"):
        tokenize(source_of(words(100)), None, "bpe", 10**9)


def test_bpe_is_trained_on_a_bounded_sample_from_all_over_the_text(monkeypatch):
    monkeypatch.setattr(corpus_module, "BPE_SAMPLE", 100_000)
    seen, train = [], LibraryTokenizer.train
    monkeypatch.setattr(LibraryTokenizer, "train", lambda texts, *rest: seen.extend(texts) or train(seen, *rest))
    tokenize(source_of("early " * 40_000 + "later " * 40_000), None, "bpe")
    assert abs(len("".join(seen)) - 100_000) <= source_module.PIECE
    assert {"early", "later"} <= set("".join(seen).split())


def test_the_sample_is_smaller_where_no_word_repeats(monkeypatch):
    monkeypatch.setattr(corpus_module, "BPE_DISTINCT", 300_000)  # bytes, of which a character here has three
    sample = "".join(corpus_module.bpe_sample(in_order(source_of(words(500_000, [*"日本語"]).replace(" ", "")))))
    assert abs(len(sample) - 100_000) <= source_module.PIECE


@pytest.mark.parametrize("source", [source_of("ab"), source_of(["one", "conversation"])])
def test_too_little_to_split_is_refused(source):
    with pytest.raises(ng.UserError, match="too short"):
        tokenize(source, None, "char")


def test_a_vocabulary_size_needs_bpe():
    with pytest.raises(ng.UserError, match="--vocab-size"):
        tokenize(source_of(words(99)), None, "char", 500)


# Streaming


@pytest.mark.parametrize(
    "text", [words(3000), words(3000, ["ann\n", "bo\n"]).replace(" ", ""), "日本語。漢字、" * 999], ids=range(3)
)
def test_cutting_a_text_into_pieces_changes_no_token(text, monkeypatch):
    monkeypatch.setattr(source_module, "PIECE", 100)
    tokenizer, source = LibraryTokenizer.train([text], 400), source_of(text)
    assert len(list(source.pieces(0))) > 50
    assert tokenize_all(source, tokenizer).ids.tolist() == tokenizer.encode(text)


def test_a_large_text_goes_through_files_and_not_through_memory(tmp_path, monkeypatch):
    text = words(1000) * 10_000
    (tmp_path / "a.txt").write_text(text, "utf-8")
    monkeypatch.setattr(spool, "IN_MEMORY", 1 << 20)
    tracemalloc.start()
    try:
        corpus = tokenize(read([tmp_path / "a.txt"]), None, "char")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(text)
    assert spelt(corpus.training) + spelt(corpus.held_out) == text


def test_a_full_disk_is_named(monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(spool, "IN_MEMORY", 10)
    monkeypatch.setattr("tempfile.TemporaryFile", full)
    with pytest.raises(ng.UserError, match=r"No space left.*TMPDIR"):
        source_of(words(99))


# A model's own tokenizer


def test_documents_are_framed_by_what_the_tokenizer_has():
    source = source_of("ab", "ba")
    assert spelt(tokenize_all(source, CharTokenizer("ab\n"))) == "ab\nba"
    assert spelt(tokenize_all(source, CharTokenizer("ab"))) == "abba"
    both = LibraryTokenizer(LibraryTokenizer.train([], 258, ["<s>", "</s>"]).tokenizer_json, bos=0, eos=1)
    assert spelt(tokenize_all(source, both)) == "<s>ab</s><s>ba</s>"
    assert spelt(tokenize_all(source_of("ab"), both)) == "ab"


def test_rare_unknown_characters_are_left_out_of_training_aloud_and_never_out_of_a_score():
    source, tokenizer = source_of("é" + "ab" * 1000), CharTokenizer("ab")
    corpus = tokenize(source, None, tokenizer)
    assert spelt(corpus.training) + spelt(corpus.held_out) == "ab" * 1000
    assert corpus.notes == ["Left out 1 character that the model has no token for: 'é'."]
    with pytest.raises(ng.UserError, match="no token for 'é', found in the text"):
        tokenize_all(source, tokenizer)
    with pytest.raises(ng.UserError, match="no token for 'é'"):
        tokenize(source_of("abé" * 1000), None, tokenizer)


def test_a_model_without_a_chat_format_gains_a_plain_one():
    source, base = source_of(*[["Who?", "Me."]] * 10), LibraryTokenizer.train([" Me Me"], 300, [END])
    corpus = tokenize(source, None, base)
    assert spelt(corpus.held_out) == f"User: Who?\nAssistant: Me.{END}"
    assert base.decode(corpus.held_out.ids[corpus.held_out.counted]) == f" Me.{END}"
    assert spelt(tokenize_all(source, base)) == spelt(corpus.held_out) * 10
    kept = LibraryTokenizer.from_json(json.loads(json.dumps(corpus.tokenizer.to_json())))
    asking, _ = kept.encode_conversation([{"role": "user", "content": "Who?"}], open_answer=True)
    assert asking == corpus.held_out.ids[~corpus.held_out.counted].tolist()
    assert not base.has_chat

    letters = tokenize(source, None, CharTokenizer.fit("Who?Me.\n"))
    assert spelt(letters.held_out) == "Who?\nMe.\n"
    assert letters.tokenizer.decode(letters.held_out.ids[letters.held_out.counted]) == "Me.\n"
    assert not letters.tokenizer.has_chat and "`chat` will not work" in letters.notes[0]


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_tokenizer_for_the_browser_frames_documents_and_conversations_its_way(kind):
    assert spelt(tokenize(source_of(*["ab"] * 10), None, kind, genai=True).held_out) == "<bos>ab<eos>"
    held_out = tokenize(source_of(*[["a", "b"]] * 10), None, kind, genai=True).held_out
    assert spelt(held_out) == "<bos><|user_start|>a<|user_end|><|assistant_start|>b<|assistant_end|><eos>"
    assert held_out.tokenizer.decode(held_out.ids[held_out.counted]) == "b<|assistant_end|><eos>"


def test_text_among_conversations_counts_whole():
    source = source_of("ab", ["a", "b"], "ba")
    tokens = tokenize_all(source, CharTokenizer("ab", CHAT_TOKENS))
    assert spelt(tokens) == f"{END}ab{END}<|user|>a<|assistant|>b{END}ba{END}"
    assert "".join(map(str, tokens.counted.astype(int))) == "1111" + "00011" + "111"


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_the_baseline_is_the_cost_of_letter_counts_whatever_the_tokens(kind):
    # Each text's first token is not predicted. One is added to each count.
    corpus = tokenize(source_of("." + "aaé" * 10), source_of(".aéz"), kind)
    bits = -sum(math.log2(count / 33) for count in (21, 11, 1))
    assert corpus.baseline_bits_per_byte == pytest.approx(bits / len("aéz".encode()))


# Batches


@given(length=st.integers(2, 200), batch=st.integers(1, 9), block=st.integers(1, 20))
def test_scoring_counts_every_token_but_the_first_once_in_consecutive_windows(length, batch, block):
    inputs, targets, sizes = zip(*scoring_batches(counting(length), batch, block), strict=True)
    inputs, targets = np.concatenate(inputs), np.concatenate(targets)
    assert targets.ravel()[: length - 1].tolist() == targets[targets != IGNORED].tolist() == list(range(1, length))
    assert (inputs + 1 == targets)[targets != IGNORED].all()
    assert sum(sizes) == 3 * (length - 1)


def test_scoring_a_sample_spreads_it_over_the_text():
    [(inputs, _, size)] = scoring_batches(counting(1000), 99, 10, most_tokens=100)
    assert (inputs[:, 0].tolist(), size) == (list(range(0, 1000, 100)), 300)


@given(spare=st.integers(1, 200), batch=st.integers(1, 9), block=st.integers(1, 20))
def test_training_windows_are_consecutive_text_and_a_pass_repeats_none(spare, batch, block):
    batches = np.array(list(islice(training_batches(counting(block + spare), batch, block, seed=1), 30)))
    assert (batches.shape, batches.dtype) == ((30, 2, batch, block), np.int32)
    assert (np.diff(batches) == 1).all() and (batches[:, 0] + 1 == batches[:, 1]).all()
    first_pass = batches[:, 0, :, 0].ravel()[: spare // block]
    assert len(set(first_pass)) == len(first_pass)


def test_training_reaches_every_token_and_pads_a_text_shorter_than_a_window():
    assert set(next(training_batches(counting(50), 999, 8, seed=0))[1].ravel()) == set(range(1, 50))
    assert next(training_batches(counting(3), 1, 4, seed=0))[1].tolist() == [[1, 2, IGNORED, IGNORED]]


@given(turn_lengths | st.integers(2, 200), st.integers(1, 9), st.integers(1, 20), st.integers(0, 40))
def test_starting_at_a_step_gives_what_an_unbroken_run_gives(lengths, batch, block, step):
    tokens = counting(lengths) if isinstance(lengths, int) else conversations(lengths)
    unbroken = list(islice(training_batches(tokens, batch, block, 1), step, step + 5))
    assert np.array_equal(list(islice(training_batches(tokens, batch, block, 1, step), 5)), unbroken)
    assert next(training_batches(tokens, batch, block, 1, 10**15))[0].shape == (batch, block)  # too far to walk


@given(turn_lengths, st.integers(1, 9), st.integers(1, 70))
def test_every_answer_is_scored_once_and_trained_on_and_no_prompt_is(lengths, batch, block):
    tokens = conversations(lengths)
    answers = tokens.ids[tokens.counted].tolist()
    assert len(answers) == tokens.targets == sum(n + 1 for turns in lengths for n in turns[1::2])
    scored = np.concatenate([targets for _, targets, _ in scoring_batches(tokens, batch, block)])
    assert scored[scored != IGNORED].tolist() == answers
    _, trained = next(training_batches(tokens, len(answers), block, seed=0))
    assert set(trained.ravel()) - {IGNORED} == set(answers)
    assert (trained != IGNORED).any(axis=1).all(), "a window with nothing to learn is wasted"


@given(turn_lengths, st.integers(0, 30))
def test_a_conversation_that_fits_a_window_is_seen_from_its_start(lengths, spare):
    tokens = conversations(lengths)
    starts = tokens.turns.starts
    block = int(np.diff(starts).max()) - 1 + spare
    openings = {tuple(tokens.ids[start : start + 2]) for start in starts[:-1]}
    for inputs, *_ in [*scoring_batches(tokens, 3, block), next(training_batches(tokens, 20, block, seed=0))]:
        assert {tuple(row) for row in inputs[:, :2]} <= openings


def test_short_conversations_share_a_window():
    [(inputs, _, _)] = scoring_batches(conversations([[3, 4]] * 100), 99, 64)  # 10 tokens each
    assert len(inputs) == math.ceil(100 / 6)
