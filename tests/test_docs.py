"""The manual's examples run, a page at a time and in order, in an empty folder.

A block whose first line is a comment such as `# model.py` is saved under that name. The pages under
docs/ may take `bp`, `net`, `images`, `labels` and model.onnx as given. The README may take nothing.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import boundprop as bp
from boundprop import cli
from boundprop.io.example import FOLDER

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w-]+\.(py|toml))\n")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names, text = {"__name__": "example"}, page.read_text("utf-8")
    if page.parent != ROOT:
        shutil.copy(FOLDER / "fashion.onnx", "model.onnx")
        names |= dict(zip(("bp", "net", "images", "labels"), (bp, *bp.example(2)), strict=True))
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if file := FILE_NAME.match(code):
            Path(file[1]).write_text(code, "utf-8")
        elif language == "python":
            # Empty lines keep a traceback's line numbers those of the page.
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + code, page, "exec"), names)
        elif language == "sh" and page.name == "tutorial.md":
            for command in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(command)
                assert program == "boundprop" and cli.main(arguments) != cli.ERROR
