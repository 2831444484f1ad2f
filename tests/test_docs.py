import re
from pathlib import Path

import pytest
import reference

from samebits import SamplingParams, config
from samebits.cluster.config import RouterConfig
from samebits.errors import install_hint

ROOT = Path(__file__).parents[1]


def test_each_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(errors="ignore"), re.M)
            assert anchor in ("", *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)), (
                page
            )


@pytest.mark.parametrize(
    ("schema", "pages"),
    [
        (SamplingParams, "sampling decoding"),
        (RouterConfig, "disaggregation"),
    ],
)
def test_every_field_is_documented(schema, pages):
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages.split())
    assert [name for name in schema.model_fields if f"`{name}`" not in text] == []


def test_every_key_that_is_passed_over_is_documented():
    text = (ROOT / "docs/from-tensorrt-llm.md").read_text()
    inert = config._INERT | config._INERT_KV | config._INERT_SPECULATION | config._INERT_TRANSCEIVER
    assert [name for name in sorted(inert) if f"`{name}`" not in text] == []


def test_the_generated_tables_are_current():
    for path, text in reference.pages():
        assert path.read_text() == text, "run make docs"


def test_nothing_suggests_installing_the_project_by_name():
    """It is not on PyPI, where its name could be a stranger's package."""
    by_name = re.compile(r"""samebits\[|pip install (-\S+ )*['"]?samebits""")
    patterns = ("*.md", "docs/*.md", "src/**/*.py", "examples/*.py", "benchmarks/*.py")
    texts = {str(path): path.read_text() for pattern in patterns for path in ROOT.glob(pattern)}
    texts["install_hint"] = install_hint("plot")
    assert [name for name, text in texts.items() if by_name.search(text)] == []
    assert "pip install '.[plot]' in a clone" in texts["install_hint"]
