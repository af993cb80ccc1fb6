"""The bounds of the grammar caches, and the limits on one constraint. Each is also a setting."""

from dataclasses import dataclass, field
from typing import Annotated

from endstop.contract.setting_types import Count, Seconds, Section

MIB = 1024 * 1024


@dataclass(frozen=True)
class CacheOptions:
    max_schema_bytes: Annotated[Count, Section.GRAMMAR_LIMITS] = MIB
    """The largest schema, regex, choice or grammar."""
    max_schema_depth: Annotated[Count, Section.GRAMMAR_LIMITS] = 128
    """How deeply a constraint may nest."""
    compile_timeout: Annotated[Seconds, Section.GRAMMAR_LIMITS] = 10.0
    """Seconds allowed to plan and compile a constraint."""
    check_timeout: Annotated[Seconds, Section.REQUESTS] = 2.0
    """Seconds allowed for the final check of one reply."""
    max_concurrent_compiles: Annotated[Count, Section.GRAMMAR_CACHE] = 4
    """The most compiles that run at once. Each runs in a process of its own."""
    grammar_cache_bytes: Annotated[Count, Section.GRAMMAR_CACHE] = 256 * MIB
    """The memory for compiled grammars."""

    # The URL may hold a password.
    redis: Annotated[str | None, Section.GRAMMAR_CACHE] = field(default=None, repr=False)
    """The URL of a Redis through which servers share compiled grammars and stored responses."""
    redis_ttl: Annotated[Seconds, Section.GRAMMAR_CACHE] = 24 * 60 * 60
    """Seconds until a grammar in Redis expires."""
    redis_max_entry_bytes: Annotated[Count, Section.GRAMMAR_CACHE] = 4 * MIB
    """The largest grammar that is kept in Redis."""
    redis_max_bytes: Annotated[Count, Section.GRAMMAR_CACHE] = 256 * MIB
    """The total size of the grammars in Redis. The oldest are evicted first."""
