"""`sample` and `chat`, as a user meets them."""

import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from text_models import CHATTING, answering, byte_tokenizer, random_language_model, scripted, watch_passes

from nanogpt_gpu.cli import chat, main
from nanogpt_gpu.data.tokenizers.characters import CharTokenizer
from nanogpt_gpu.formats.model_file import save_model
from nanogpt_gpu.formats.stored import Stored
from nanogpt_gpu.generation import LanguageModel
from nanogpt_gpu.lora import LoraConfig

SUMS = CharTokenizer("\n +0123456789=")
PATH = Path("mes modèles") / "l'été 1.safetensors"  # every test here has spaces and accents in its path
ON_NUMPY = [str(PATH), "--device", "cpu"]
ESCAPES = "\x1b]0;x\x07\x9b2J\r\n"

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PATH.parent.mkdir()


def saved(model):
    save_model(PATH, Stored.of(model))
    return model


@pytest.fixture
def model(cpu):
    return saved(random_language_model(SUMS))


@pytest.fixture
def command(capsys):
    """Run a command on the saved model, and return its standard output and standard error."""

    def command(name, *options):
        status, (out, err) = main([name, *ON_NUMPY, *options]), capsys.readouterr()
        assert status == 0, err
        return out, err

    return command


@pytest.fixture
def refusal(refused):
    return lambda name, *options: refused(shlex.join([name, *ON_NUMPY, *options]))


def sample_process(*options, **environment):
    line = [sys.executable, "-m", "nanogpt_gpu", "sample", *ON_NUMPY, *options]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | environment)


@pytest.mark.parametrize(
    ("options", "prompt", "keywords"),
    [
        (["--temperature=1"], "", {"temperature": 1.0}),
        (["--start=1+1="], "1+1=", {}),
        (["--start", "12"], "12", {}),
        (["--start="], "", {}),
        (["--top-k", "0"], "", {}),
        (["--top-k", "1"], "", {"temperature": 0}),
        (["--top_k=10000"], "", {}),
        (["--top-p", "0.5"], "", {"top_p": 0.5}),
        (["--beams", "3"], "", {"beams": 3}),
    ],
    ids=str,
)
def test_sample_prints_the_prompt_and_what_generate_gives(options, prompt, keywords, model, command):
    expected = model.generate(prompt, 20, seed=1, **keywords)
    assert len(expected) == 20
    assert command("sample", "--max-new-tokens=20", "--seed=1", *options) == (f"{prompt}{expected}\n", "")


def test_a_prompt_longer_than_the_context_is_cut_to_its_end_with_a_note(model, command):
    prompt = "1+2+3+4+5+6+7+8+9="
    out, err = command("sample", "--start", prompt, "--max-new-tokens=20", "--seed=1")
    assert out == f"{prompt}{model.generate(prompt[-12:], 20, seed=1)}\n"
    assert re.search("18 tokens.*last 12", err)


def test_a_prompt_comes_from_a_file_as_in_nanogpt(model, command, refusal):
    Path("prompt.txt").write_bytes("1+1=2\r\n2+2=".encode("utf-8-sig"))
    assert command("sample", "--start=FILE:prompt.txt", "--max-new-tokens=0") == ("1+1=2\n2+2=\n", "")
    assert "Cannot read the prompt from other.txt" in refusal("sample", "--start=FILE:other.txt")


def test_no_new_tokens_give_only_the_prompt(model, command):
    assert command("sample", "--start=1+1=", "--max-new-tokens=0") == ("1+1=\n", "")


@pytest.mark.parametrize(
    "option",
    [
        "max_new_tokens=-1",
        "num_samples=0",
        "num_samples=-2",
        "num_samples=999999999",
        "beams=0",
        "beams=-1",
        "max_documents=0",
        "top_k=-1",
        "top_p=0",
        "temperature=-1",
        "temperature=nan",
    ],
)
def test_a_size_out_of_range_is_refused_by_name(option, model, refusal):
    assert option.split("=")[0] in refusal("sample", f"--{option}")


def test_a_console_that_cannot_show_a_character_gets_a_question_mark():
    tokenizer = byte_tokenizer()
    saved(scripted(tokenizer, [*tokenizer.encode(">é中!"), tokenizer.eos]))
    with sample_process("--start=>", PYTHONIOENCODING="cp1252") as process:
        out, err = process.communicate()
    assert (process.returncode, out.rstrip(), err) == (0, ">é?!".encode("cp1252"), b"")


def test_a_reader_that_stops_early_ends_an_endless_sample_quietly(model):
    with sample_process("--max-new-tokens=1000000000") as process:
        assert len(process.stdout.read(30)) == 30
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_characters_split_across_tokens_reach_the_output_whole_in_every_sample(command):
    tokenizer = byte_tokenizer()
    saved(scripted(tokenizer, [*tokenizer.encode(">é中😀"), tokenizer.eos]))
    assert command("sample", "--start=>", "--num-samples=2")[0] == f">é中😀\n{'-' * 15}\n>é中😀\n"


def test_an_adapter_is_chosen_by_name(model, command, refusal, rng):
    texts, config = {"none": model.generate("1", 20, 0)}, LoraConfig(rank=2, alpha=2)
    for name in ("poems", "sums"):
        shapes = config.weight_shapes(model.gpt.config)
        model.gpt.add_lora(name, config, {key: rng.standard_normal(size, np.float32) for key, size in shapes.items()})
        model.gpt.attach(name)
        texts[name] = model.generate("1", 20, 0)
    saved(model)
    line = ["sample", "--start=1", "--max-new-tokens=20", "--temperature=0"]
    assert len(set(texts.values())) == 3
    assert {name: command(*line, "--adapter", name)[0][1:-1] for name in texts} == texts
    assert command(*line)[0][1:-1] == texts["sums"]
    assert "'poems', 'sums', none" in refusal(*line, "--adapter=plays")


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture
def asked(monkeypatch):
    """The contents of the messages that the model is given for each answer."""
    asked, stream_chat = [], LanguageModel.stream_chat

    def watched(model, messages, *args, **kwargs):
        asked.append([message["content"] for message in messages])
        return stream_chat(model, messages, *args, **kwargs)

    monkeypatch.setattr(LanguageModel, "stream_chat", watched)
    return asked


@pytest.mark.parametrize("name", ["sample", "chat"])
def test_a_terminal_gets_no_control_characters_and_a_pipe_gets_the_exact_text(name, command, pipe, monkeypatch):
    saved(answering(ESCAPES))
    pipe(b"Hello\n")
    assert command(name)[0] == f"{ESCAPES}\n"
    pipe(b"Hello\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command(name)[0] == r"\x1b]0;x\x07\x9b2J" + "\n\n"


def test_chat_answers_each_piped_line_and_keeps_the_history(command, pipe, asked):
    saved(answering("Yes."))
    pipe("One\r\n\r\nTwo".encode("utf-8-sig"))
    assert command("chat", "--system", "Agree.") == ("Yes.\nYes.\n", "")
    assert asked == [["Agree.", "One"], ["Agree.", "One", "Yes.", "Two"]]


def test_chat_runs_each_token_of_the_conversation_once(command, pipe, monkeypatch):
    saved(answering("Yes."))
    pipe(b"One\nTwo\n")
    passes = watch_passes(monkeypatch)
    command("chat")
    turns = "<|user|>One<|assistant|>Yes.<|endoftext|><|user|>Two<|assistant|>Yes."
    assert CHATTING.decode(np.concatenate(passes, axis=1)[0]) == turns


def test_chat_forgets_the_oldest_turns_and_says_so_once(command, pipe, asked):
    saved(answering("Yes.", block_size=40))
    pipe(b"One\nTwo\nThree\nFour\n" + b"x" * 50)
    out, err = command("chat", "--system=Agree.", "--max-new-tokens=10")
    assert out == "Yes.\n" * 5
    assert asked[2:] == [["Agree.", "Two", "Yes.", "Three"], ["Agree.", "Three", "Yes.", "Four"], ["Agree.", "x" * 50]]
    assert re.fullmatch(r".*forgotten.*\n.*59 tokens.*last 40.*\n", err)


def test_chat_names_an_unknown_character_and_goes_on(command, pipe, asked):
    saved(answering("Yes."))
    pipe("One\nCafé?\n".encode() + b"\xff\nTwo\n")
    out, err = command("chat")
    assert (out, asked[-1]) == ("Yes.\nYes.\n", ["One", "Yes.", "Two"])
    assert "no token for 'é'" in err
    assert len(err.splitlines()) == 2


def test_a_seed_repeats_a_conversation(command, pipe):
    saved(random_language_model(CHATTING))
    outputs = []
    for seed in "112":
        pipe(b"One\nOne\n")
        outputs.append(command("chat", "--max-new-tokens=9", "--seed", seed)[0])
    assert outputs[0] == outputs[1] != outputs[2]


def test_chat_refuses_before_it_reads_anything(model, refusal):
    assert re.search("no chat format.*`sample`", refusal("chat"))
    saved(answering("Yes."))
    assert "no token for 'é'" in refusal("chat", "--system=é")
    assert "max_new_tokens" in refusal("chat", "--max-new-tokens=-1")


def test_ctrl_c_ends_an_answer_and_ctrl_d_the_conversation(command, asked, monkeypatch):
    saved(answering("Maybe."))
    keys, show, handler = iter(["One", KeyboardInterrupt, "Two", EOFError]), chat.show, signal.getsignal(signal.SIGINT)

    def typed(prompt):
        if isinstance(line := next(keys), str):
            return line
        raise line

    def interrupting(text):
        show(text)
        if text == "y" and len(asked) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", typed)
    monkeypatch.setattr(chat, "show", interrupting)
    assert command("chat")[0] == "May\nMaybe.\n"
    assert asked[-1] == ["One", "May", "Two"]
    assert signal.getsignal(signal.SIGINT) is handler
