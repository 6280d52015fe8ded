"""The docs' examples run, their links resolve, and the reference misses no name."""

import re
from pathlib import Path

import pytest

import fp16gemm
from tests.support.fixtures import on_cpu  # noqa: F401

pytestmark = pytest.mark.usefixtures("on_cpu")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# An example that needs a download is fenced as ```py, which renders alike.
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def run_examples(page):
    """Runs a page's examples in order, as one script, with the page's line numbers."""
    text, namespace = read(page), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        code = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(read(page))], ids=lambda page: page.name
)
@pytest.mark.sampled(1)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(page)
    printed = capsys.readouterr().out
    for shown in re.findall(r"this prints:\n\n```text\n(.*?)^```$", read(page), re.S | re.M):
        assert shown in printed


def anchors(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


@pytest.mark.parametrize(
    "module", [fp16gemm, fp16gemm.linen, fp16gemm.nnx, fp16gemm.functional, fp16gemm.toolkit]
)
def test_the_reference_lists_every_export(module):
    listed = set(re.findall(r"`(\w+)[`(]", read(ROOT / "docs/api.md")))
    assert set(module.__all__) <= listed


@pytest.mark.parametrize(
    "page, subject, fact",
    [
        ("README.md", "The `cuda13` extra", "compute capability 7.5 and driver 580"),
        ("docs/migrating.md", "| `batch_dot`", 'precision="true_fp16"'),
    ],
)
def test_what_a_user_must_know_first_is_said(page, subject, fact):
    assert any(subject in line and fact in line for line in read(ROOT / page).splitlines())
