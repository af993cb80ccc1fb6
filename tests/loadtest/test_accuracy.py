"""The study of accuracy: its splits and its arithmetic."""

import json

import pytest

from loadtest.accuracy import chart, fits, settings
from loadtest.accuracy.data import CASES, Split
from loadtest.accuracy.speed import Entrant, Tally, race
from tests.conftest import SHARED
from tests.servers import smol_server


@pytest.mark.skipif(not (SHARED / "labelled").is_dir(), reason="the labelled data is absent")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("snips-70", [(70, 100)] * 7), ("banking77", [(770, 3080)]), ("receipts", [(100, 200)])],
)
def test_a_case_has_its_whole_test_split(name, sizes):
    splits = CASES[name].splits(SHARED / "labelled")
    assert [(len(each.train), len(each.test)) for each in splits] == sizes


def test_the_table_pools_the_values_of_all_tasks():
    def result(right, labelled, answered, seconds, passed):
        overall = {"right": right, "labelled": labelled, "answered": answered}
        review = {"total": answered, "passed": passed, "wrong": passed // 10}
        scores = {"overall": overall, "rows": 10, "rows_right": {"value": right / 40}}
        return {
            "scores": scores,
            "fit_seconds": seconds,
            "review": {"values": review, "nulls": review},
        }

    row = fits.table_row(CASES["snips-70"], [result(20, 30, 30, 90, 20), result(4, 30, 10, 60, 0)])
    assert row.split(" | ")[2:7] == ["0.480", "30%", "1.5 min", "50%", "10.0%"]


def test_a_tally_counts_values_and_whole_documents(tmp_path):
    tally = Tally("a", is_fitted=True, seconds=2)
    tally.add(json.dumps({"a": "New  york", "b": None}), {"a": "New York"})
    tally.add(json.dumps({"a": "x", "b": "y"}), {"a": "x"})
    tally.add('{"a": "cut', {"a": "x"})
    assert (tally.f1, tally.rate) == (pytest.approx(4 / 6), 0.5)
    chart.draw([tally], tmp_path / "chart.svg")
    assert "F1 on SNIPS" in (tmp_path / "chart.svg").read_text()


def test_a_peer_learns_from_the_examples_in_its_prompt():
    rows = [{"text": f"Go to {c}", "answer": {"city": c}} for c in ("Oslo", "Lima", "Rome", "Bern")]
    split = Split("trips", {"properties": {"city": {}}}, rows[:3], rows[3:])
    [tally] = race([Entrant("peer", smol_server().url, 2)], [split], clients=1)
    assert (tally.f1, tally.right_documents) == (1, 1)


def test_servers_are_compared_reply_by_reply(tmp_path, capsys):
    rows = [{"text": f"I live in {c}.", "answer": {"city": c}} for c in ("Oslo", "Lima")] * 51
    (tmp_path / "receipts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    url = smol_server().url
    settings.main([str(tmp_path), url, url, "--snips=0", "--banking77=0"])
    first, second = capsys.readouterr().out.splitlines()[2:]
    assert first == second
    assert first.split(" | ")[2:5] == ["1.000", "2", "2 of 2"]
