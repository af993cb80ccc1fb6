import json

import numpy as np
import pytest

from loadtest.decisions import accuracy, speed
from tests.servers import tiny_server


def test_the_calibration_error_weighs_each_bins_gap_by_its_rows():
    confidences, right = np.array([0.95, 0.95, 1.0, 0.25]), np.array([True, False, True, True])
    wanted = 3 / 4 * abs(2.9 / 3 - 2 / 3) + 1 / 4 * abs(0.25 - 1)
    assert accuracy.calibration_error(confidences, right) == pytest.approx(wanted)


@pytest.mark.slow
def test_the_study_counts_right_answers(tmp_path, capsys):
    texts = {"GetWeather": "Will it rain today?", "PlayMusic": "Play a song by Queen."}
    # Whichever label the model gives a text, one of its two rows is right.
    rows = [{"task": task, "text": text} for text in texts.values() for task in texts]
    (tmp_path / "snips-test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    accuracy.main([tiny_server().url, "--data", str(tmp_path), "--only", "snips"])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert (cells[1], cells[2][:5], cells[-1]) == ("4", "50.0%", "0 of 4 change |")


@pytest.mark.slow
def test_the_race_times_every_way_of_asking(capsys):
    url = tiny_server().url
    speed.main([url, f"chats={url}", "--tokens", "40", "--rounds", "1"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert (len(rows), sum("chats: 20 chats" in row for row in rows)) == (14, 6)
