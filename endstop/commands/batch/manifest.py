"""What a job's manifest records of its arguments, and what a resumed job takes back from it."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from endstop.batch.extraction import Extraction
from endstop.batch.operations import Operation
from endstop.batch.prompts import RowTemplate
from endstop.checkpoint.task_folder import TASK_FILE
from endstop.commands.schema_file import read_class, read_schema_file
from endstop.config.batch_settings import BatchSettings
from endstop.contract.constraint import Constraint
from endstop.contract.errors import StartupError
from endstop.contract.request import SOURCE_BREAK

_PLACEHOLDER_OR_CHARACTER = re.compile(r"\{\{|\}\}|(\{[^{}]+\})|.", re.DOTALL)


def settings_as_begun(earlier: dict[str, Any], settings: BatchSettings) -> BatchSettings:
    """Gives a resumed job the defaults that it began with, which a later release may change."""
    begun: dict[str, Any] = {}
    if earlier.get("task"):
        return settings
    match earlier.get("model"):
        case [str(name), *_] if not settings.url:
            begun["model"] = name
    match earlier.get("prompt"):
        case [str(prompt), _, _, show_schema]:
            begun |= {"prompt": prompt} | ({"show_schema": False} if show_schema is False else {})
    left_out = {name: begun[name] for name in begun.keys() - settings.model_fields_set}
    return settings.model_copy(update=left_out)


def source_as_begun(
    earlier: dict[str, Any], operation: Operation, settings: BatchSettings
) -> tuple[Operation, str | list[str] | None]:
    """Returns the operation to resume with, and its source of quotes as the manifest records it."""
    if not (
        isinstance(operation, Extraction) and operation.request.quotes and settings.source is None
    ):
        return operation, settings.source
    match earlier.get("prompt"):
        case [_, _, None, *_]:
            # The job's spans count from the start of the prompt. Its source has the same offsets,
            # with nothing to quote in place of the instruction.
            text = operation.request.prompt.text
            blanked = _PLACEHOLDER_OR_CHARACTER.sub(lambda found: found[1] or SOURCE_BREAK, text)
            request = dataclasses.replace(operation.request, source=RowTemplate(blanked))
            return dataclasses.replace(operation, request=request), None
    return operation, operation.request.prompt.columns


def schema_text(
    schema: str | None, constraint: Constraint | None, settings: BatchSettings
) -> str | None:
    if schema and read_class(schema):
        # This is Pydantic's own schema, so that a change to `FullSchema` can't block a resume.
        constraint = read_schema_file(schema, settings)
    if constraint is None:
        return None
    text, *_ = dataclasses.astuple(constraint.shape)
    return text if isinstance(text, str) else json.dumps(text)


def task_digest(folder: Path) -> str:
    """A task may be moved or copied, and stays the same while its files do."""
    digest = hashlib.sha256()
    for path in (folder / TASK_FILE, *sorted(folder.glob("adapter_*"))):
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise StartupError(f"Can't read {path}: {error.strerror}.") from None
    return f"sha256:{digest.hexdigest()}"


def job_description(
    operation: Operation, source: str | list[str] | None, model: str, settings: BatchSettings
) -> dict[str, Any]:
    """Besides the input and the schema, this must stay the same for two runs to share a file."""
    prompt, kept = None, None
    if isinstance(operation, Extraction):
        prompt, kept = operation.request.prompt.text, list(operation.kept_columns) or None
    return {
        "sheet": settings.sheet,
        "prompt": [prompt, settings.system, source, settings.show_schema],
        "id": settings.id,
        "keep": kept,
        "model": [
            str(Path(model).resolve()) if Path(model).is_dir() else model,
            *((None, None) if settings.url else (settings.revision, settings.worker.quantization)),
        ],
    }
