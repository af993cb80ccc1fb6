"""`endstop check` reports how a schema is enforced. It needs a tokenizer, but no weights."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from endstop.assembly import check_whitespace_setting
from endstop.checkpoint import pretrained
from endstop.checkpoint.generation_config import read_generation_defaults
from endstop.checkpoint.hub import find_checkpoint
from endstop.checkpoint.tokenizers import load_tokenizer
from endstop.class_schemas import unstated_limits
from endstop.commands.schema_file import (
    naming_in_errors,
    read_class,
    read_example_file,
    read_schema_file,
)
from endstop.config.base import Settings
from endstop.config.settings import CheckSettings
from endstop.contract.constraint import Constraint
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.cache import CacheOptions, GrammarCache
from endstop.grammar_cache.schema.advice import MAY_REFUSE


def check(file: str, settings: CheckSettings, example_files: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the report of `POST /v1/grammars`, plus each example's file and failing line."""
    check_whitespace_setting(settings)
    with naming_in_errors(file):
        constraint = read_schema_file(file, settings)
    examples = []
    for name in example_files:
        with naming_in_errors(name):
            examples.append(read_example_file(name, constraint))
    with naming_in_errors(file):
        report = asyncio.run(report_on(constraint, examples, _vocabulary(settings), settings))
    if adapter := read_class(file):
        # A schema's warnings only guess at what a class refuses. The class gives exact ones.
        certain = [each for each in report["warnings"] if each["code"] != MAY_REFUSE]
        report["warnings"] = [*certain, *unstated_limits(adapter)]
    for name, text, tried in zip(example_files, examples, report.get("examples", ()), strict=True):
        tried["file"] = name
        if not tried["writable"]:
            lines = text[: tried["offset"]].split("\n")
            tried |= {"line": len(lines), "column": len(lines[-1]) + 1}
    return report


def _vocabulary(settings: CheckSettings) -> Vocabulary:
    checkpoint = find_checkpoint(
        settings.model, settings.revision, settings.trust_remote_code, settings.download_dir
    )
    config = pretrained.load_config(checkpoint, settings.worker.config_format)
    eos = read_generation_defaults("vllm", checkpoint).eos
    loaded = load_tokenizer(settings, checkpoint, config.model_type, settings.gateway)
    return pretrained.load_vocabulary(loaded, config, eos)


async def report_on(
    constraint: Constraint, examples: list[str], vocabulary: Vocabulary, settings: Settings
) -> dict[str, Any]:
    grammars = GrammarCache(vocabulary, settings.options(CacheOptions))
    async with contextlib.aclosing(grammars):
        return await grammars.explain(constraint, examples or None)
