"""Runs `endstop fit` and `endstop eval` as a user would, and adds up their results."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loadtest.accuracy.data import Case, Split

MAX_ERROR = 0.05
HEADER = (
    "| Data | Model | F1 | Rows wholly right | Longest fit | Values unreviewed | Of those, wrong "
    "| Nulls unreviewed | Of those, wrong |\n" + "| --- " * 9 + "|"
)
_SOME_ROWS_FAILED = 3


def result_of(model: str, split: Split, folder: Path) -> dict[str, Any]:
    """The report of `endstop eval` on the test rows. One that is in `folder` is used again."""
    if not (saved := folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (schema := folder / "schema.json").write_text(json.dumps(split.schema))
        for name, rows in (("train", split.train), ("test", split.test)):
            (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
        subject, seconds = [f"--model={model}", f"--schema={schema}"], None
        if split.train:
            start, task = time.perf_counter(), folder / "task"
            flags = [*subject, f"--output={task}", f"--max-error={MAX_ERROR}"]
            (folder / "fit.txt").write_bytes(_endstop("fit", folder / "train.jsonl", flags))
            subject, seconds = [f"--task={task}"], time.perf_counter() - start
        flags = [*subject, "--json", f"--output={folder / 'answers.jsonl'}"]
        report = json.loads(_endstop("eval", folder / "test.jsonl", flags))
        saved.write_text(json.dumps(report | {"fit_seconds": seconds}))
    result: dict[str, Any] = json.loads(saved.read_text())
    return result


def table_row(case: Case, results: Sequence[dict[str, Any]]) -> str:
    """Every value of every task counts the same."""

    def total(*path: str) -> float:
        found: list[Any] = list(results)
        for key in path:
            found = [each[key] for each in found]
        return float(sum(found))

    right, labelled, answered = (
        total("scores", "overall", name) for name in ("right", "labelled", "answered")
    )
    rows_right = sum(r["scores"]["rows_right"]["value"] * r["scores"]["rows"] for r in results)
    cells = [
        f"{2 * right / (labelled + answered):.3f}",
        f"{rows_right / total('scores', 'rows'):.0%}",
    ]
    if seconds := [each["fit_seconds"] for each in results if each["fit_seconds"]]:
        cells.append(f"{max(seconds) / 60:.1f} min")
        for kind in ("values", "nulls"):
            count, passed, wrong = (total("review", kind, n) for n in ("total", "passed", "wrong"))
            cells.append(f"{passed / count:.0%}" if count else "")
            cells.append(f"{wrong / passed:.1%}" if passed else "")
    cells += [""] * (7 - len(cells))
    return f"| {case.title} | {case.model.partition('/')[2]} | {' | '.join(cells)} |"


def _endstop(command: str, rows: Path, flags: Sequence[str]) -> bytes:
    words = [sys.executable, "-m", "endstop", command, str(rows), "--labels=answer", *flags]
    done = subprocess.run(words, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, _SOME_ROWS_FAILED):
        raise SystemExit(f"error: endstop {command} failed on {rows}")
    return done.stdout
