"""What the simulated model says: prose, or under a grammar a list of records."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import numpy as np
from tokenizers import Tokenizer

from endstop.worker.decode.rows import SamplingRow
from loadtest.texts import person

SCHEMA = {"type": "array", "items": person(Random(0)).schema}
PROSE = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
_SCRIPTS = 61
_RECORDS = 120
_PROSE_CHARACTERS = 20_000


class Scripts:
    def __init__(self, folder: Path) -> None:
        tokenizer, random = Tokenizer.from_file(str(folder / "tokenizer.json")), Random(0)
        starts = (random.randrange(len(PROSE) - _PROSE_CHARACTERS) for _ in range(_SCRIPTS))
        texts = [PROSE[start : start + _PROSE_CHARACTERS] for start in starts]
        lists = [json.dumps([person(random).facts for _ in range(_RECORDS)]) for _ in texts]
        self._prose, self._records = (
            [each.ids for each in tokenizer.encode_batch(kind)] for kind in (texts, lists)
        )

    def next_token(self, row: SamplingRow) -> int:
        """The prompt's end chooses the script."""
        history, prompt = row.history, row.prompt_length
        scripts = self._prose if row.mask is None else self._records
        script = scripts[sum(history[prompt - 12 : prompt]) % _SCRIPTS]
        token = script[(len(history) - prompt + len(row.draft)) % len(script)]
        if row.mask is None or row.allows(token):
            return token
        # The reply has left its script, after a wrong draft or during a closing.
        word = int(row.mask.astype(bool).argmax())
        return 32 * word + int(np.log2(int(row.mask[word]) & -int(row.mask[word]) or 1))
