from random import Random

import pytest
import torch

from endstop.worker.model import transfer
from endstop.worker.model.transfer import DeviceLists

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [(), (4, 900)])
def test_a_mirror_has_each_list_whatever_came_and_went(size):
    random, mirror = Random(0), DeviceLists(CPU, *size)
    lists = [[] for _ in range(7)]
    for _ in range(400):
        lists[random.randrange(7)] = random.choices(range(99), k=random.randint(1, 50))
        chosen, firsts = random.sample(lists, random.randint(1, 4)), []
        tails = [random.choices(range(99), k=random.randint(0, 3)) for _ in chosen]
        for each in chosen:
            firsts.append(max(len(each) - random.randint(0, 2), 0))
            each[firsts[-1] :] = random.choices(range(99), k=random.randint(2, 5))
        for each, tail, start in zip(
            chosen, tails, mirror.update(chosen, firsts, tails), strict=True
        ):
            assert mirror.values[start : start + len(each + tail)].tolist() == each + tail


def test_only_what_is_new_is_sent_even_as_other_lists_take_turns(monkeypatch):
    sent, upload = [], transfer.upload_values
    monkeypatch.setattr(transfer, "upload_values", lambda v, d: sent.append(v[1]) or upload(v, d))
    mirror, long = DeviceLists(CPU, 2, 1000), list(range(900))
    mirror.update([long], [0])
    for step in range(5):
        long.append(step)
        mirror.update([[7], long], [0, len(long)])
        assert sent[-1] == [7, step]


def test_a_mirror_that_graphs_read_never_moves():
    with pytest.raises(ValueError, match="don't fit"):
        DeviceLists(CPU, 1, 2).update([[1, 2, 3]], [0])
