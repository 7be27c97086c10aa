"""The manual. A `python` block runs here. A `py` block needs hardware or is a fragment, and is only parsed."""

import ast
import re
from pathlib import Path

import pytest

from . import operator_page
from .helpers import save_small_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@each_page
@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_its_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_small_model(tmp_path / "model.onnx")
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    ast.parse("\n".join(blocks(page, "py")))


@each_page
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_operator_page_is_current():
    assert operator_page.PAGE.read_text() == operator_page.page(), "run: python -m tests.operator_page"
