import json
import re

import pandas
import pytest

from tests.conftest import ROOT
from tests.forking import Forked
from tests.servers import environment, smol_server


def run_example(page):
    """Run the first Python example on a page against the shared server, and return its names."""
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    exec(code.replace("http://127.0.0.1:8000", smol_server().url), names := {})
    return names


def test_the_example_prints_the_right_values_whole_and_streamed(capsys):
    run_example("README.md")
    whole, streamed = capsys.readouterr().out.split("\n", 1)
    assert whole == "name='Ada Okafor' age=36 city='Lisbon'"
    assert json.loads(streamed) == {"name": "Ada Okafor", "age": 36, "city": "Lisbon"}


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.md)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
        assert not anchor or anchor in anchors


@pytest.mark.slow
def test_the_command_that_opens_the_page_on_extraction_gives_its_table(tmp_path, monkeypatch):
    page = (ROOT / "docs/extraction.md").read_text()
    _, *words, output = re.search(r"^\$ (.*)", page, re.MULTILINE)[1].split()
    monkeypatch.chdir(ROOT)
    (log := tmp_path / "log").touch()
    job = Forked([*words, str(tmp_path / output), "--cpu-threads", "1"], environment(), log)
    assert job.wait() == 0, log.read_text()
    for row in pandas.read_excel(tmp_path / output).itertuples():
        assert f"| {row.path} | {row.company} | {row.date:%Y-%m-%d} | {row.total:g} |" in page
    assert row.row == 2


def test_the_example_of_extraction_gives_quotes_with_their_spans():
    names = run_example("docs/extraction.md")
    start, end = names["choice"].fields[0]["span"]
    assert names["email"][start:end] == names["choice"].message.parsed.customer_name == "Ada Okafor"
