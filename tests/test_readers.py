"""Files of every kind, as people save them, and the limits on them."""

import csv
import gzip
import io
import json
import os
import pickle
import sys
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nanogpt_gpu as ng
from nanogpt_gpu.data.corpus import read, tokenize, tokenize_all
from nanogpt_gpu.data.readers import files, json_values, limits
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer

TEXT = "Café\n\n日本語 🙂\n"
TEXTS = ['Where is my café card, "please"?', "It has not come;\nit is late, very late", "Can I top up with 3,50 euros?"]
LABELS = ["late", "text", "top up"]
cells = st.text(st.sampled_from([*"ab é,;\t|\"'\n\\{["]), min_size=1).map(str.strip).filter(bool)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def documents(source):
    whole = [list(source.pieces(document)) for document in range(source.documents)]
    return ["".join(pieces) if isinstance(pieces[0], str) else pieces[0] for pieces in whole]


def contents(name, content, **options):
    return documents(read([write(name, content)], **options))


def refusal(name, content=None, **options):
    with pytest.raises(ng.UserError) as error:
        read([name if content is None else write(name, content)], **options)
    return str(error.value)


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def pair(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


# Text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{n}") for n in (8, "16-le", "16-be"))]
)
def test_byte_order_marks_line_ends_and_decomposed_accents_do_not_change_the_text(mark, encoding, newline):
    saved = (mark + unicodedata.normalize("NFD", TEXT).replace("\n", newline)).encode(encoding)
    source = read([write("a.txt", saved)])
    assert documents(source) == [TEXT]
    assert (source.bytes, source.characters, source.alphabet) == (len(TEXT.encode()), len(TEXT), set(TEXT))
    assert source.fingerprint == read([write("other name", TEXT)]).fingerprint


def test_other_bytes_need_an_encoding_and_the_message_says_where():
    saved = ("line\n" * 100_000 + "The café").encode("cp1252")
    assert "a.txt is not utf-8 text at line 100,001, after 'The caf'" in refusal("a.txt", saved)
    assert "--encoding" in refusal("a.txt")
    assert contents("a.txt", saved, encoding="cp1252")[0].endswith("café")
    assert contents("a.txt", TEXT.encode("utf-32"), encoding="utf-32") == [TEXT]
    assert "NUL bytes" in refusal("a.txt", "text".encode("utf-16-le"))
    assert "--encoding" in refusal("a.txt", encoding="utf-16")
    assert "no encoding called 'hex'" in refusal("a.txt", encoding="hex")


def test_the_fingerprint_tells_where_documents_end():
    one, other = (read([write("a.jsonl", lines(texts))]).fingerprint for texts in (["ab", "c"], ["a", "bc"]))
    assert one != other


@pytest.mark.parametrize(
    ("piped", "field", "expected"),
    [
        *((text, None, [text]) for text in (TEXT, "[1] A note", "{x} is a set")),
        (lines({"text": text} for text in TEXTS), None, TEXTS),
        (json.dumps([{"text": text} for text in TEXTS], indent=1), None, TEXTS),
        (lines([{"text": "a" * files.CHUNK}]), None, ["a" * files.CHUNK]),
        ("a,b\nc,d\n", "b", ["d"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_standard_input(piped, field, expected, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode("utf-16"))))
    assert documents(read(["-"], field=field)) == expected


def test_missing_and_empty_input_is_named():
    assert "a.txt does not exist" in refusal("a.txt")
    assert "No file matches *.txt" in refusal("*.txt")
    assert "a.txt is empty" in refusal("a.txt", " \n")
    assert "a.csv is empty" in refusal("a.csv", "text,label\n")


# Folders

PROJECT = {
    "Makefile": "all:",
    "a.py": "print(1)",
    "src/b.c": "int b;",
    "src/empty.py": "",
    "package.json": '{"name": "thing", "description": "A thing that does things, at length"}',
    "package-lock.json": "{",
    "logo.png": b"\x89PNG\0\xff",
    "server.key": "secret",
    ".env": "secret",
    "nohup.out": "ours",
    ".git/config": "[core]",
    "env/pyvenv.cfg": "home",
    "env/lib/c.py": "c",
    "src/__pycache__/a.txt": "cached",
    "out/metrics.jsonl": '{"text": "ours"}',
    "out/model.safetensors": "ours",
    "out/notes.txt": "ours",
    "begun/metrics.jsonl": '{"text": "ours"}',
}


@pytest.mark.parametrize("path", ["project", "project.zip", "project/**/*", "project/*"])
def test_a_folder_of_source_code_gives_its_code_and_says_what_was_skipped(path):
    for name, content in PROJECT.items():
        write(f"project/{name}", content)
    write("project.zip", zipped(PROJECT))
    source = read([path])
    assert documents(source) == ["all:", "print(1)", "int b;"]
    for name in "package.json", "package-lock.json", "logo.png", "server.key", "env/", "out/", "begun/", "empty.py":
        assert name in " ".join(source.notes).replace(os.sep, "/")


def test_a_run_written_into_its_data_changes_nothing():
    before = read([Path(write("essays/a.txt", TEXT)).parent]).fingerprint
    for name in "metrics.jsonl", "state.safetensors", "run/metrics.jsonl":
        write(f"essays/{name}", '{"text": "ours"}')
    assert read(["essays"]).fingerprint == before
    assert "runs and models" in refusal("essays/run")


def test_a_glob_finds_each_file_once_and_a_name_with_brackets_is_a_name():
    for name in "a.txt", "b.md", "deep/c.txt", "[x].txt":
        write(name, name)
    assert documents(read(["**/?.txt", "a.*"])) == ["a.txt", "deep/c.txt"]
    assert documents(read(["[x].txt"])) == ["[x].txt"]


def test_a_copy_of_a_file_is_skipped_and_named():
    essays = {"a.txt": "One two.\n", "b.csv": "text\nx\ny\n", "c.md": "One\ntwo.", "d.jsonl": lines(["x", "y"])}
    for name, content in essays.items():
        write(name, content)
    write("e.zip", zipped(essays))
    for paths in ["."], [*essays, "a.txt", "e.zip"]:
        source = read(paths)
        assert (documents(source), source.fingerprint) == (["One two.\n", "x", "y"], read(["[ab].*"]).fingerprint)
        assert source.notes[1].startswith("Skipped (copies): c.md of a.txt, d.jsonl of b.csv,")
        assert len(source.notes) == 2


def test_a_file_is_no_copy_of_one_in_an_archive_that_was_skipped():
    write("a.zip", zipped({"a.txt": "text " * 9, "b.txt": b"\xe9" * 999})), write("b.txt", "text " * 9)
    assert documents(read(["."])) == ["text " * 9]


@pytest.mark.parametrize("paths", [["*.txt"], ["a.txt", "./~$a.txt"], ["."]])
def test_words_mark_on_an_open_document_is_skipped(paths):
    write("a.txt", "text"), write("~$a.txt", b"\4Anna\0")
    assert read(paths).notes == ["Skipped (made by tools): ~$a.txt."]


def test_a_stray_file_is_skipped_whole_and_named_but_the_bulk_of_a_folder_is_not():
    write("essays/a.txt", "first " * 100_000), write("essays/c.txt", "last")
    clean = read(["essays"])
    write("essays/b.txt", b"Z" * 2_000_000 + b" caf\xe9")
    source = read(["essays"])
    assert (documents(source), source.alphabet, source.bytes) == (documents(clean), clean.alphabet, clean.bytes)
    assert source.fingerprint == clean.fingerprint
    assert "b.txt is not utf-8" in source.notes[0] and "--encoding" in source.notes[0]

    write("data/README.md", "About"), write("data/a.csv", table([["en", "fr"], *zip(TEXTS, TEXTS, strict=True)]))
    assert "--field" in refusal("data")
    write("data/more.md", "About " * 99)
    assert "no field 'de'" in refusal("data", field="de")


def test_a_name_cannot_steer_the_terminal():
    source = read([write("a.zip", zipped({"a.txt": "text", ".\x1b[2J": "text"}))])
    assert source.notes == ["Skipped (hidden): a.zip/.\\x1b[2J."]


# Records


@pytest.mark.parametrize("name", ["text", "remark"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    "above",
    [
        [],
        [["Queries"]],
        [["Queries", "", ""], ["", "", ""]],
        [["Queries, March; all"], ["Exported:", "2024-03-01"], []],
    ],
)
def test_a_table_as_spreadsheets_save_it_gives_the_same_text(name, separator, above):
    header, *rows = [["", "Label", f" {name.upper()} "], *zip(range(3), LABELS, TEXTS, strict=True)]
    saved = table([*above, header, rows[0], [], ["", "", ""], rows[1], header, [*rows[2], ""]], delimiter=separator)
    for encoding, first in ("utf-8", ""), ("utf-8-sig", f"sep={separator}\r\n"), ("utf-16", ""):
        assert contents("a.csv", (first + saved).encode(encoding)) == TEXTS


@given(st.lists(st.tuples(cells, cells), min_size=1), st.sampled_from(",;\t"), st.booleans())
def test_any_cells_come_back(tmp_path_factory, rows, separator, quote_all):
    saved = table([("label", "text"), *rows], delimiter=separator, quoting=int(quote_all))
    assert contents(tmp_path_factory.mktemp("table") / "a.csv", saved) == [text for _, text in rows]


@pytest.mark.parametrize("name", ["text", "line"])
@pytest.mark.parametrize("separator", [",", ";"])
def test_a_lone_column_keeps_its_commas(name, separator):
    texts = [*TEXTS, "One, two", "Three, four", "Five, six"]
    assert contents("a.csv", table([[name], *zip(texts)], delimiter=separator)) == texts


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("columns", [[TEXTS], [TEXTS, ["late", "lost", "new"]], [["late", "lost", "late"], TEXTS]])
def test_a_table_without_a_header_keeps_its_first_row(columns, separator):
    assert contents("a.csv", table(zip(*columns, strict=True), delimiter=separator)) == TEXTS
    assert "first row as a record" in " ".join(read(["a.csv"]).notes)


@pytest.mark.parametrize(
    "header", [[], ["name"], ["First name"], ["pet_names"], ["0"], ["WHO"], ["My list", "", "Name"]]
)
@pytest.mark.parametrize("entries", [["emma", "olivia", "ava"], ["New York", "Oslo", "Cape Town", "Lima"]])
def test_a_list_of_names_is_whole_with_or_without_a_header(header, entries):
    assert contents("a.csv", table(zip([*header, *entries]))) == entries


@pytest.mark.parametrize("opening", ["```", "```csv"])
@pytest.mark.parametrize(
    "columns",
    [
        [["text", *TEXTS]],
        [["label", *LABELS], ["text", *TEXTS]],
        [["Age", *range(3)], ["What did you think of it?", *TEXTS]],
    ],
)
def test_a_markdown_fence_is_no_part_of_a_table(opening, columns):
    assert contents("a.csv", f"{opening}\n{table(zip(*columns, strict=True))}```\n") == TEXTS


def test_the_columns_of_a_table_without_a_header_have_numbers():
    saved = "Hello,late\nGoodbye,lost\nThanks,late\n"
    assert "'column 1', 'column 2'" in refusal("a.csv", saved)
    assert contents("a.csv", saved, field="column 1") == ["Hello", "Goodbye", "Thanks"]


def test_a_question_is_a_header_above_numbers_or_when_it_is_named():
    question = "What did you think of it?"
    assert contents("a.csv", table([["Age", question], *zip(range(3), TEXTS, strict=True)])) == TEXTS
    assert contents("a.csv", table([[question], *zip(TEXTS)]), field=question) == TEXTS


def test_quotes_in_a_tsv_are_characters_unless_they_pair_up():
    assert contents("a.tsv", 'id\ttext\n1\t"Go", he said\n2\t"No\n') == ['"Go", he said', '"No']
    assert contents("a.tsv", table([["text"], *zip(TEXTS)], delimiter="\t")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,fine\n2,"never closed\n3,more\n', "unclosed quote in the row at line 3"),
        ("a.csv", "id,text\n1,fine\n2,fine\n3,one, two\n", "3 cells at line 4, but its header has 2"),
        ("a.csv", "1,one\n2,two\n", "no header"),
        ("a.csv", "en,fr\none,un\ntwo,deux\n", "Its fields are 'en', 'fr'. Name one with `--field NAME`"),
        ("a.csv", "id,label\n1,late\n2,lost\n", "--field"),
        ("a.csv", "text,label\n,late\n,lost\n", "2 records with no text in 'text'"),
        ("a.jsonl", 'My data\n{"text": "a"}\n', "not valid JSON at line 1, near 'My data"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "not valid JSON at line 4"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "not valid JSON at line 2"),
        ("a.json", "[1, 2]", "fields are none"),
        *((f"a.{kind}", "text", f"a.{kind} is damaged") for kind in ("zip", "gz", "pdf", "docx", "parquet")),
        ("a.gz", gzip.compress(b"text" * 99)[:-9], "a.gz is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_message_with_the_cause(name, content, message):
    assert message in refusal(name, content)


def test_the_field_taken_is_named_and_another_can_be_chosen():
    write("a.jsonl", lines([{"Title": "T", "text": "body", "meta": {"by": "me"}, "a,b": "comma"}, {"title": "U"}]))
    assert read(["a.jsonl"]).notes == [
        "Took the field 'text': a.jsonl.",
        "Skipped 1 record with no text in 'text': a.jsonl.",
    ]
    for field, expected in {
        "TITLE": ["T", "U"],
        "meta.by": ["me"],
        "a,b": ["comma"],
        "title, text": [pair("T", "body")],
    }.items():
        assert documents(read(["a.jsonl"], field=field)) == expected
    assert "no field 'txt' for --field to take. Its fields are 'title', 'text'" in refusal("a.jsonl", field="txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff" + lines({"Text": text.replace("\n", "\r\n")} for text in TEXTS).replace("\n", "\r\n\r\n")),
        ("a.json", json.dumps([{"id": 1, "remark": text} for text in TEXTS], indent=2)),
        ("a.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]})),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", lines({"text": text} for text in TEXTS)),
        ("a.JSONL.gz", gzip.compress(lines({"text": text} for text in TEXTS).encode())),
        ("a.zip", zipped({"b/a.csv.gz": gzip.compress(table([["text"], *zip(TEXTS)]).encode())})),
    ],
    ids=range(7),
)
def test_records_in_any_wrapping_give_the_same_text(name, content):
    assert contents(name, content) == TEXTS


@given(st.lists(cells, min_size=1), st.integers(1, 40), st.sampled_from([".json", ".jsonl"]))
def test_json_is_the_same_wherever_the_reads_end(tmp_path_factory, texts, chunk, suffix):
    records = [{"n": -12.5e3, "text": text, "more": [True, None]} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "CHUNK", chunk)
        saved = json.dumps(records) if suffix == ".json" else lines(records)
        assert contents(tmp_path_factory.mktemp("json") / f"a{suffix}", saved) == texts


@pytest.mark.parametrize(
    "record",
    [
        {"messages": pair("Add\n\n2+2", "4")},
        pair("Add\n\n2+2", "4"),
        {"messages": json.dumps(pair("Add\n\n2+2", "4"))},
        {"messages": pair([{"type": "text", "text": "Add\n\n2+2"}], "4")},
        {"conversations": [{"from": "human", "value": "Add\n\n2+2"}, {"from": "gpt", "value": "4"}]},
        {"Question": "Add\n\n2+2", "Answer": 4},
        {"prompt": pair("Add\n\n2+2", "4")[:1], "completion": pair("Add\n\n2+2", "4")[1:]},
        {"instruction": "Add", "input": "2+2", "output": "4"},
    ],
)
def test_conversations_in_their_usual_forms(record):
    assert contents("a.jsonl", lines([record] * 2)) == [pair("Add\n\n2+2", "4")] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("columns.json", json.dumps({"id": [1, 2], "Prompt": ["a", "c"], "Response": ["b", "it's"]})),
        ("columns.json", json.dumps({"messages": [pair("a", "b"), pair("c", "it's")]})),
        ("pandas.csv", table([["", "messages"], [0, pair("a", "b")], [1, pair("c", "it's")]])),
        ("asked.jsonl", lines({"prompt": pair(p, r)[:1], "completion": r} for p, r in [("a", "b"), ("c", "it's")])),
        ("chosen.jsonl", lines({"prompt": p, "response": pair(p, r)} for p, r in [("a", "b"), ("c", "it's")])),
    ],
    ids=lambda value: value[:12],
)
def test_conversations_as_data_libraries_save_them(name, content):
    assert contents(name, content) == [pair("a", "b"), pair("c", "it's")]


def test_a_system_field_is_the_first_message():
    whole = [{"role": "system", "content": "s"}, *pair("a", "b")]
    assert contents("a.csv", "System,prompt,response\ns,a,b\n,a,c\n") == [whole, pair("a", "c")]
    assert contents("a.jsonl", lines({"system": "s", "messages": turns} for turns in (whole, whole[1:]))) == [whole] * 2
    assert contents("a.csv", "system,response\na,b\n", field="system,response") == [pair("a", "b")]


def test_markup_that_is_read_as_text_is_mentioned():
    assert read([write("a.rtf", r"{\rtf1 text}")]).notes == ["Took the markup for text too: a.rtf."]


def test_records_that_cannot_be_used_are_counted():
    bad = [pair("a", " "), pair("a", "\ud83d"), [*pair("a", "b"), {"role": "tool", "content": "c"}]]
    source = read([write("a.jsonl", lines({"messages": messages} for messages in [pair("a", "b"), *bad]))])
    assert documents(source) == [pair("a", "b")]
    assert sum("Skipped 1 record with" in note for note in source.notes) == 3


# Extras


def test_parquet():
    import pyarrow.parquet

    columns = {"image": [b"\0"] * 3, "label": [1, 2, 3], "text": TEXTS, "chat": [pair("a", "b")] * 3}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert documents(read(["a.parquet"])) == TEXTS
    assert documents(read(["a.parquet"], field="chat")) == [pair("a", "b")] * 3


def test_docx_gives_paragraphs_and_tables_with_tracked_changes_accepted():
    import docx

    document = docx.Document()
    paragraph = document.add_paragraph("Café ")
    for change in "ins", "del":
        run = paragraph.add_run(change)
        paragraph._p.append(wrapper := docx.oxml.OxmlElement(f"w:{change}"))
        wrapper.append(run._r)
    document.add_table(1, 1).cell(0, 0).text = "cell"
    document.add_paragraph("one\ttwo\nthree")
    document.save("a.docx")
    assert documents(read(["a.docx"])) == ["Café ins\ncell\none\ttwo\nthree\n"]


def test_pdf_gives_its_pages_and_a_scan_is_named():
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    for name, pages in {"a.pdf": ["Café one", "", "two"], "scan.pdf": [""]}.items():
        with PdfPages(name) as pdf:
            for text in pages:
                (figure := Figure()).text(0.1, 0.5, text)
                pdf.savefig(figure)
    assert documents(read(["a.pdf"])) == ["Café one\ntwo\n"]
    assert "OCR" in refusal("scan.pdf")


@pytest.mark.parametrize(
    ("extra", "module", "package"),
    [("pdf", "pypdf", "pypdf"), ("docx", "docx", "python-docx"), ("parquet", "pyarrow.parquet", "pyarrow")],
)
def test_a_missing_extra_names_its_install_command(extra, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    write(f"folder/a.{extra}", zipped({}))
    assert f"`pip install {package}`" in refusal("folder")


# nanoGPT's folders


def prepare(training, held_out, meta=None):
    for name, ids in {"train": training, "val": held_out}.items():
        write(f"data/{name}.bin", np.array(ids, "<u2").tobytes())
    write("data/input.txt", "not read")
    if meta is not None:
        write("data/meta.pkl", meta if isinstance(meta, bytes) else pickle.dumps({"itos": dict(enumerate(meta))}))
    return "data"


def test_a_prepared_folder_keeps_its_ids_and_its_split():
    source = read([prepare([2, 1, 0] * 10, [0, 0, 1], "béa")])
    corpus = tokenize(source, None, source.tokenizer)
    assert (corpus.training.ids.tolist(), corpus.held_out.ids.tolist()) == ([2, 1, 0] * 10, [0, 0, 1])
    assert (corpus.tokenizer.characters, source.characters, source.bytes) == ("béa", 33, 44)
    assert len(tokenize_all(source, source.tokenizer)) == 33

    other = CharTokenizer("abéz")
    assert tokenize(source, None, other).held_out.ids.tolist() == other.encode("bbé")
    assert tokenize_all(read(["data/val.bin"]), other).ids.tolist() == other.encode("bbé")
    alone = tokenize(read(["data/train.bin"]), None, source.tokenizer)
    assert (len(alone.training), alone.held_out.ids.tolist()) == (27, [2, 1, 0])
    with pytest.raises(ng.UserError, match=r"Name its val\.bin"):
        tokenize(source, source, source.tokenizer)


def test_a_bad_prepared_folder_is_refused_and_its_pickle_is_not_run():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    assert "it would run" in refusal(prepare([0], [0], pickle.dumps({"itos": Payload()})))
    assert not Path("ran").exists()
    assert "damaged" in refusal(prepare([0], [0], b"}r\xff\xff\xff\x7f."))  # asks for a memo of 32 GB
    assert "holds the id 2" in refusal(prepare([0, 2], [0], "ab"))
    assert "val.bin is empty" in refusal(prepare([0], [], "ab"))


def test_gpt2s_tokenizer_out_of_reach_gets_a_message(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert "could not be fetched from openai-community/gpt2" in refusal(prepare([0], [0]))


@pytest.mark.peers
def test_without_a_vocabulary_the_ids_are_gpt2s():
    source = read([prepare([15496, 995, 50256, 15496, 50256], [995, 15496])])
    assert source.tokenizer.decode(source.prepared[0].ids) == "Hello world<|endoftext|>Hello<|endoftext|>"
    corpus = tokenize(source, None, "char")
    assert sorted(corpus.tokenizer.decode(corpus.training.ids).split("<|endoftext|>")) == [
        "",
        "",
        "Hello",
        "Hello world",
    ]


# Limits


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [("a.jsonl", '{"text": "a"}\n{"text": "', "a"), ("a.csv", "text\n", "a"), ("a.csv", 'text\n"', "a" * 999 + "\n")],
    ids=["json", "line", "cell"],
)
def test_a_record_past_the_limit_is_refused(name, start, filling):
    assert "more than 32,000,000 characters at line 2" in refusal(name, start + filling * (33_000_000 // len(filling)))


def test_a_cell_that_passes_the_limit_within_the_first_rows_is_refused():
    cell = "a" * 4000 + "\n" + "a" * (limits.RECORD - 20)
    assert "more than 32,000,000 characters at line 2" in refusal("a.csv", f'text\n"{cell}"\n')


def test_a_long_record_within_the_limit_is_read():
    text = "word " * 400_000 + "end"
    assert (
        contents("a.csv", table([["id", "text"], [1, text]])) == contents("a.jsonl", lines([{"text": text}])) == [text]
    )


def test_nesting_is_limited():
    def nested(depth):
        return '{"text": "a", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert contents("a.jsonl", nested(limits.NESTING)) == ["a"]
    for depth in limits.NESTING + 1, 1_000_000:
        assert "nested more than 100 deep at line 1" in refusal("a.jsonl", nested(depth))
    archive = zipped({"a.txt": "a"})
    for _ in range(limits.ARCHIVE_NESTING - 1):
        archive = zipped({"a.zip": archive})
    assert contents("a.zip", archive) == ["a"]
    assert "more than 4 deep" in refusal("a.zip", zipped({"a.zip": archive}))


def test_an_archive_that_expands_too_far_is_refused_before_it_is_unpacked(monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr(limits, "FREE_EXPANSION", files.CHUNK)
    bomb, small = b"a" * 5_000_000, zipped({"a.txt": b"a" * 200_000})
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 9999] * 999}), "a.parquet")
    write("a.zip", zipped({"a.txt": bomb})), write("a.docx", zipped({"word/document.xml": bomb}))
    write("many.zip", zipped({f"{n}.zip": small for n in range(99)}))
    # Only the start of this one can be unpacked, so the refusal comes before its end is reached.
    write("a.gz", gzip.compress(4 * bomb) + np.random.default_rng(0).bytes(300_000))
    for name in "a.zip", "a.docx", "a.gz", "many.zip", "a.parquet":
        assert "unpacks to more than 100 times its size" in refusal(name)
    assert "deflate" in refusal("a.zip", zipped({"a.txt": "a"}, zipfile.ZIP_BZIP2))
