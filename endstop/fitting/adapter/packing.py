"""Lays out a training step's rows for the forward pass, with no padding.

Every row starts with the same template and instruction. A pack holds that prefix once, and then
the rest of each row. A row attends only to the prefix and to itself, so its logits are the same as
they would be alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch


@dataclass(frozen=True)
class TokenRow:
    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply)


@dataclass(frozen=True)
class Pack:
    tokens: list[int]
    positions: list[int]
    owners: list[int]
    """Each token's row, counted from 1. The shared prefix is 0."""
    outputs: list[int]
    """The index of each token whose logits predict a token of a reply."""
    targets: list[int]

    @classmethod
    def of(cls, rows: Sequence[TokenRow]) -> "Pack":
        # Each row keeps its prompt's last token, whose logits start its reply.
        columns = zip(*(row.prompt[:-1] for row in rows), strict=False)
        prefix = [each[0] for each in takewhile(lambda column: len(set(column)) == 1, columns)]
        shared = len(prefix)
        pack = cls(prefix, list(range(shared)), [0] * shared, [], [])
        for owner, row in enumerate(rows, 1):
            own = (row.prompt + row.reply)[shared:-1]
            pack.tokens.extend(own)
            pack.positions.extend(range(shared, shared + len(own)))
            pack.owners.extend([owner] * len(own))
            pack.outputs.extend(range(len(pack.tokens) - len(row.reply), len(pack.tokens)))
            pack.targets.extend(row.reply)
        return pack

    def mask(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
        """An additive mask of shape [1, 1, tokens, tokens]. One row takes the model's own."""
        if self.owners[-1] == 1:
            return None
        owners = torch.tensor(self.owners, device=device)
        seen = ((owners[:, None] == owners) | (owners == 0)).tril()
        return torch.where(seen, 0.0, torch.finfo(dtype).min).to(dtype)[None, None]


def packs_of(rows: Sequence[TokenRow], most_tokens: int) -> Iterator[Pack]:
    """A row that is longer than `most_tokens` gets a pack of its own."""
    together: list[TokenRow] = []
    for row in rows:
        if together and len(Pack.of([*together, row]).tokens) > most_tokens:
            yield Pack.of(together)
            together = []
        together.append(row)
    yield Pack.of(together)
