"""Real files, against what the standard library reads from them."""

import csv
import json
from pathlib import Path

import pytest

from nanogpt_gpu.data.corpus import read, tokenize, tokenize_all
from nanogpt_gpu.data.tokenizers.chat import END

pytestmark = pytest.mark.peers
DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.mark.parametrize(("name", "vocab_size"), [("tinyshakespeare.txt", 65), ("names.txt", 27)])
def test_a_text_has_nanogpts_ids_and_split(name, vocab_size):
    text, corpus = (DATA / name).read_text("utf-8"), tokenize(read([DATA / name]), None, "char")
    id_of = {character: i for i, character in enumerate(sorted(set(text)))}
    assert [*corpus.training.ids, *corpus.held_out.ids] == [id_of[character] for character in text]
    assert (corpus.tokenizer.vocab_size, len(corpus.training)) == (vocab_size, int(len(text) * 0.9))


def test_bankings_held_out_part_has_every_label():
    with (DATA / "banking77_train.csv").open(encoding="utf-8") as file:
        label_of = {row["text"].strip(): row["category"] for row in csv.DictReader(file)}
    corpus = tokenize(read([DATA / "banking77_train.csv"]), None, "char")
    training, held_out = (
        corpus.tokenizer.decode(tokens.ids).split(END)[1:-1] for tokens in (corpus.training, corpus.held_out)
    )
    assert {*training, *held_out} == set(label_of)
    assert len({label_of[text] for text in held_out}) == 77


def test_gsm8k_counts_its_answers_only():
    answers = [json.loads(line)["answer"] for line in (DATA / "gsm8k_test.jsonl").read_bytes().splitlines()]
    source = read([DATA / "gsm8k_test.jsonl"])
    tokens = tokenize_all(source, tokenize(source, None, "bpe", 1000).tokenizer)
    assert tokens.tokenizer.decode(tokens.ids[tokens.counted]) == END.join([*answers, ""])
