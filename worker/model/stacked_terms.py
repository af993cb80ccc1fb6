"""All the adapters' terms for one layer, as one pair of matrices."""

from typing import NamedTuple

import torch

from endstop.worker.weights.matrix import LowRank, Projection


class StackedTerms(NamedTuple):
    down: torch.Tensor  # [ranks, inputs]
    up: torch.Tensor  # [outputs, ranks]
    owners: torch.Tensor  # int32 [ranks]: each rank's adapter

    @staticmethod
    def of(projection: Projection) -> "StackedTerms | None":
        """Return None if no adapter has a term for the layer."""
        return _stack([_owned(n, term) for n, term in enumerate(projection.adapters, 1) if term])


def restacked(old: StackedTerms | None, number: int, term: LowRank | None) -> StackedTerms | None:
    """Return the stack with `term` in place of that adapter's, or None if no term is left."""
    parts = []
    if old and (kept := old.owners != number).any():
        parts.append(StackedTerms(old.down[kept], old.up[:, kept], old.owners[kept]))
    return _stack([*parts, _owned(number, term)] if term else parts)


def _owned(number: int, term: LowRank) -> StackedTerms:
    return StackedTerms(*term, torch.full((len(term.down),), number, dtype=torch.int32))


def _stack(parts: list[StackedTerms]) -> StackedTerms | None:
    if not parts:
        return None
    downs, ups, owners = zip(*parts, strict=True)
    return StackedTerms(torch.cat(downs), torch.cat(ups, 1), torch.cat(owners))
