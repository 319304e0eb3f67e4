"""The manual's Python, the example and the notebooks run as written."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import SHAPE, TEXT

import nanogpt_gpu as ng

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PYTHON = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each Python block, behind enough empty lines for a traceback to give its line in the page."""
    text = page.read_text("utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in PYTHON.finditer(text)]


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if blocks(page)]


def execute(page):
    names = {"__name__": "page"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # it leaves the text to its reader, and the model's size to the defaults
        Path("input.txt").write_text("ROMEO: " + TEXT, "utf-8")
        monkeypatch.setattr(ng, "train", partial(ng.train, **SHAPE))
    assert len(execute(page)) > 2  # it defined something, besides its name and the builtins


def test_the_wgsl_of_the_page_on_custom_ops_runs(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute(ROOT / "docs" / "custom-ops.md")["run"].model.gpt.device is gpu


def test_the_classifier_learns_and_a_replay_gives_the_same_weights(device):
    example = runpy.run_path(str(ROOT / "examples" / "classifier.py"))
    assert example["accuracy"] > 0.98  # guessing gives a third, and a linear model about half
    weights, rng = example["weights"], np.random.default_rng(1)
    start, batches = [rng.normal(0, 0.3, w.shape) for w in weights], rng.integers(1024, size=(20, 64))

    def trained(step):
        for w, values in zip(weights, start, strict=True):
            w.assign(values)
        for batch in batches:
            step(ng.tensor(example["points"][batch]), ng.tensor(example["labels"][batch]))
        return np.concatenate([w.numpy().ravel() for w in weights])

    assert_array_equal(trained(example["fast_step"]), trained(example["step"]))


def test_there_are_six_notebooks_without_outputs():
    assert len(NOTEBOOKS) == 6
    for path in NOTEBOOKS:
        assert not any(cell.get("outputs") for cell in json.loads(path.read_text("utf-8"))["cells"]), path.name


def executed(notebook, folder):
    from nbclient import NotebookClient

    return NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_and_its_solution_is_right(path, tmp_path):
    import nbformat

    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(PYTHON.search(notebook.cells[-1].source)[1]))
    outputs = [output for cell in executed(notebook, tmp_path).cells for output in cell.get("outputs", ())]
    assert sum(kind.startswith("image/") for output in outputs for kind in output.get("data", ())) >= 2
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]


@pytest.mark.slow
def test_training_in_a_notebook_is_live_and_can_be_interrupted_continued_and_run_again(adapter, tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    (tmp_path / "text.txt").write_text("<b>$x$</b> & " * 200)
    setup = f"""
import _thread, nanogpt_gpu as ng
from nanogpt_gpu.training.notebook import LiveView
ng.set_device(*{adapter})
options = dict(max_iters=200, eval_interval=20, n_layer=1, n_head=2, n_embd=16, block_size=12, batch_size=3)
"""
    interrupted = """
def interrupt_once(view, metrics, update=LiveView.update):
    LiveView.update = update
    _thread.interrupt_main()

LiveView.update = interrupt_once
run = ng.train("text.txt", **options)
assert run.stopped_by and run.steps < 200
"""
    continued = "run = run.resume()\nassert run.steps == 200\nrun"
    again = "run = ng.train('text.txt', **options)\nprint(ng.inspect.memory().in_use)"
    cells = [new_code_cell(source) for source in (setup, interrupted, continued, again, again, again)]
    cells = executed(new_notebook(cells=cells), tmp_path).cells

    live, result = (output.data["text/html"] for output in cells[2].outputs if "data" in output)
    assert "Step 200 of 200" in live
    assert "A sample" in live
    assert "&lt;" in live
    assert "<b>" not in live
    assert "<img" in live
    assert "<img" in result
    second, third = ("".join(x.text for x in cell.outputs if x.get("name") == "stdout") for cell in cells[-2:])
    assert int(third.split()[-1]) - int(second.split()[-1]) < 4096  # sizes are rounded, and the weights take 25 KiB
