import os
import runpy

import pytest

from tests.conftest import ROOT, SMOL
from tests.servers import environment

EXAMPLES = ROOT / "examples"
PRINTS = {
    "no_server": ["Person(", "Person(", "Person("],
    "openai_sdk": ["Person(", "Person(", "Weather("],
    "with_instructor": ["Person("],
    "with_langchain": ["Person(", "It is raining in "],
    "with_pydantic_ai": ["Person("],
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_an_example_runs(path, smol, monkeypatch, capsys):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", smol.address["base_url"])
    monkeypatch.setenv("ENDSTOP_MODEL", SMOL)
    monkeypatch.setenv("ENDSTOP_CPU_THREADS", "1")
    runpy.run_path(str(path), run_name="__main__")
    lines, starts = capsys.readouterr().out.splitlines(), PRINTS[path.stem]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=False)] == starts
