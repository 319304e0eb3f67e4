"""The manual's Python runs as written."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_python_page_runs(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["losses"][-1].item() < names["losses"][0].item()
