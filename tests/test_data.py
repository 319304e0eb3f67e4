"""Reading text, the tokenizer, and batches."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nanogpt_gpu as ng
from nanogpt_gpu.data.batches import IGNORED, scoring_batches, training_batches
from nanogpt_gpu.data.reader import read_text
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer

TEXT = "Café\n\n日本語 🙂\n"


@given(st.text(min_size=1))
def test_decoding_undoes_encoding_and_every_id_is_used(text):
    tokenizer = CharTokenizer.fit(text)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert set(ids) == set(range(tokenizer.vocab_size))
    assert all(type(i) is int for i in ids)
    assert tokenizer.encode("") == []


@given(st.lists(st.characters(), min_size=2, unique=True))
def test_an_unknown_character_is_named(characters):
    unknown, *known = characters
    with pytest.raises(ng.UserError) as error:
        CharTokenizer.fit("".join(known)).encode(known[0] + unknown)
    assert repr(unknown) in str(error.value)


@pytest.mark.parametrize("wrong", [-1, 2])
def test_decoding_refuses_an_id_out_of_range(wrong):
    with pytest.raises(ng.UserError, match="from 0 to 1"):
        CharTokenizer("ab").decode([0, wrong])


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(("written", "named"), [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16")])
def test_byte_order_marks_and_line_endings_do_not_change_the_text(written, named, newline, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, written, newline=newline)
    assert read_text([tmp_path / "a.txt"], named) == TEXT


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("c.md", "b/z.txt", "a.TXT", "d.png"):
        (tmp_path / name).write_text(name)
    assert read_text([tmp_path], "utf-8") == "a.TXT\nb/z.txt\nc.md"


@given(length=st.integers(2, 200), batch=st.integers(1, 9), block=st.integers(1, 20))
def test_scoring_counts_every_token_but_the_first_once(length, batch, block):
    tokens, targets = np.concatenate(list(scoring_batches(np.arange(length), batch, block)), axis=1)
    counted = targets != IGNORED
    assert targets[counted].tolist() == list(range(1, length))
    assert (tokens[counted] + 1 == targets[counted]).all()


@given(spare=st.integers(1, 200), batch=st.integers(1, 9), block=st.integers(1, 20))
def test_training_windows_are_consecutive_text_and_a_pass_repeats_none(spare, batch, block):
    batches = list(islice(training_batches(np.arange(block + spare), batch, block, seed=1), 30))
    assert {windows.shape for windows in batches} == {(batch, block + 1)}
    assert (np.diff(batches) == 1).all()
    first_pass = np.concatenate(batches)[: spare // block, 0]
    assert len(set(first_pass)) == len(first_pass)
