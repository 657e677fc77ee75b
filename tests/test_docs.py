"""The Python blocks of the README and the docs run as they are."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script_of(markdown):
    """The blocks as one script in which each line keeps its number, for tracebacks."""
    script = ""
    for block in BLOCK.finditer(markdown):
        script += "\n" * (markdown.count("\n", 0, block.start(2)) - script.count("\n"))
        script += re.sub(f"(?m)^{block[1]}", "", block[2])
    return script


def test_only_python_blocks_are_taken_and_keep_their_lines():
    markdown = "text\n```python\na\n```\n```sh\nb\n```\n- item\n  ```python\n  c\n  ```\n"
    assert script_of(markdown).split("\n") == ["", "", "a", *[""] * 6, "c", ""]


def marked(page):
    starts_ray = "Cluster(" in script_of(page.read_text("utf-8"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.ray] if starts_ray else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES])
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    # In a process of its own, since a page may register ops or change settings.
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    command = [sys.executable, "-W", "error", script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_reference_lists_every_public_name():
    from tools import reference

    def names(page):
        return re.findall(r"^\| `([\w.]+)", page, re.MULTILINE)

    assert names(reference.PAGE.read_text(encoding="utf-8")) == names(reference.page())
