"""An input that changes while a job reads it."""

import os

import pytest

from endstop.batch.inputs.stamps import InputChanged
from tests.endstop.batch.inputs.reading import opened, saved

TEXT = "id,text\n1,a\n2,b\n"


def reorder(path):
    before = path.stat()
    saved(path, "id,text\n2,b\n1,a\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))


CHANGES = {
    "reordered": reorder,
    "cut": lambda path: saved(path, 'id,text\n1,"'),
    "grown": lambda path: saved(path, TEXT + "3,c\n"),
    "replaced": lambda path: saved(path.with_name(".new"), TEXT).replace(path),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("rows_read", range(3))
def test_no_row_comes_from_a_changed_file(tmp_path, change, rows_read):
    rows = iter(opened(path := saved(tmp_path / "in.csv", TEXT)))
    for _ in range(rows_read):
        next(rows)
    CHANGES[change](path)
    with pytest.raises(InputChanged, match=r"in\.csv changed"):
        next(rows)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_document_is_noticed_before_or_after_its_turn(tmp_path, change):
    paths = [saved(tmp_path / name, TEXT) for name in ("a.txt", "b.txt")]
    documents = opened(tmp_path, ["text"])
    next(rows := iter(documents))
    CHANGES[change](paths[0])
    assert next(rows).cells["text"] == TEXT
    for later in (rows, documents.rows([0])):
        with pytest.raises(InputChanged, match=r"a\.txt changed"):
            next(later)
