"""Builds cache keys, which cover everything that a compiled grammar depends on."""

import hashlib
from functools import cache
from importlib.metadata import version

from endstop.contract.constraint import Constraint, Enforcer
from endstop.contract.vocabulary import Vocabulary

FORMAT_VERSION = 7
"""Raise this whenever a constraint would get a different plan or compiled form."""


@cache
def library_versions() -> tuple[str, ...]:
    return tuple(version(name) for name in ("xgrammar", "llguidance", "outlines-core"))


def constraint_key(constraint: Constraint, vocabulary: Vocabulary) -> str:
    fields = (FORMAT_VERSION, library_versions(), vocabulary.fingerprint, constraint)
    return hashlib.sha256(repr(fields).encode()).hexdigest()


def plan_key(constraint: Constraint, vocabulary: Vocabulary, backend: Enforcer) -> str:
    return f"{constraint_key(constraint, vocabulary)}-{backend}"
