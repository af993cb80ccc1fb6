"""No chunk ends inside an image whose tokens see each other, and no prompt starves."""

import random

import pytest

from endstop.contract.request import PromptImage
from endstop.worker.schedule.cache import CacheManager
from endstop.worker.schedule.layout import KvShape, StateLayout
from endstop.worker.schedule.sequence import Sequence
from endstop.worker.schedule.whole_images import WholeImageScheduler

LONGEST, SEQUENCES = 40, 6


def random_sequence(generator):
    images, length = [], generator.randint(1, 50)
    for _ in range(generator.randrange(3)):
        size = generator.choice([2, 17, LONGEST])
        images.append(PromptImage(b"", bytes([generator.randrange(2)]), length, length + size))
        length += size + generator.randint(1, 20)
    sequence = Sequence([0] * length, group=str(generator.random()), images=tuple(images))
    sequence.repeatable = generator.random() < 0.3
    return sequence


@pytest.mark.parametrize("seed", range(30))
def test_every_prompt_finishes_while_new_ones_keep_coming(seed):
    generator = random.Random(seed)
    budget = LONGEST + SEQUENCES - 1 + generator.choice([0, 0, 50])
    layout = StateLayout.of({0: KvShape(1, 1)}, {})
    cache = CacheManager(layout, generator.choice([13, 100]), 0, lambda *_: None, budget, seed % 2)
    scheduler, ages = WholeImageScheduler(cache, SEQUENCES), {}
    for _ in range(300):
        while len(ages) < SEQUENCES + 2:
            scheduler.add(sequence := random_sequence(generator))
            ages[sequence] = 0
        work = scheduler.plan()
        assert 0 < sum(count for _, count in work) <= budget
        for sequence, count in work:
            assert 0 < count <= sequence.pending
            cache.advance(sequence, count)
            assert not any(each.start < sequence.computed < each.end for each in sequence.images)
            if not sequence.pending:
                scheduler.remove(sequence)
                del ages[sequence]
        ages = {sequence: age + 1 for sequence, age in ages.items()}
        assert max(ages.values(), default=0) < 200
