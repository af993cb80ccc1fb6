import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import smol_server

ROOT = Path(__file__).parent.parent


def test_the_example_prints_a_valid_object_whole_and_streamed():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("http://127.0.0.1:8000", smol_server().url)
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    whole, streamed = result.stdout.split("\n", 1)
    assert whole == "name={name!r} age={age} city={city!r}".format(**json.loads(streamed))


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.md)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
        assert not anchor or anchor in anchors


def test_the_example_of_extraction_gives_quotes_with_their_spans():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/extraction.md").read_text(), re.DOTALL)[
        1
    ]
    exec(code.replace("http://127.0.0.1:8000", smol_server().url), names := {})
    start, end = names["choice"].fields[0]["span"]
    assert names["email"][start:end] == names["choice"].message.parsed.customer_name == "Ada Okafor"
