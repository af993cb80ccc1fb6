"""What a job asks of its server, or of its own compiler, before it sends any row."""

import logging
from typing import Any

from endstop.batch.extraction import Extraction
from endstop.batch.remote_model import RemoteModel
from endstop.commands.batch.plan import JobPlan
from endstop.commands.check.report import warnings_as_text
from endstop.commands.schema_file import naming_in_errors, read_class
from endstop.config.batch_settings import BatchSettings
from endstop.contract.constraint import Constraint
from endstop.contract.errors import StartupError
from endstop.gateway.protocol.request_bodies import ConstraintBody
from endstop.grammar_cache.schema.advice import MAY_REFUSE

log = logging.getLogger("endstop")


async def connect(url: str, settings: BatchSettings) -> RemoteModel:
    """An aiohttp session must be made inside its event loop."""
    return RemoteModel(url, settings.api_key, settings.concurrency)


async def served_name(remote: RemoteModel, plan: JobPlan, is_plain: bool) -> str:
    settings = plan.settings
    wanted = settings.model if "model" in settings.model_fields_set else None
    if plan.task and (folder := settings.task_folder):
        cards = await remote.models()
        names = [name for name, card in cards.items() if "task_fingerprint" in card]
        if is_plain or not names:
            raise StartupError("--url serves no task. Run: endstop serve --task NAME=FOLDER")
        if (wanted := wanted or folder.name) not in names:
            raise StartupError(
                f"--url serves no task named {wanted}. Give the task's name there as --model: "
                f"it has {', '.join(names)}."
            )
        if cards[wanted]["task_fingerprint"] != plan.task.fingerprint:
            raise StartupError(
                f"The task that --url serves as {wanted} isn't the one in {folder}. If you fitted "
                "it again, restart the server."
            )
        return wanted
    if is_plain and wanted is None and len(cards := await remote.models()) > 1:
        raise StartupError(f"--url has {len(cards)} models. Choose one with --model.")
    return await remote.served_name(wanted)


async def warn_of_schema(plan: JobPlan, remote: RemoteModel | None) -> None:
    operation, schema, constraint = plan.operation, plan.schema, plan.constraint
    if not (schema and constraint and isinstance(operation, Extraction)):
        return
    with naming_in_errors(schema):
        report = await (
            _ask_for_report(operation, remote) if remote else _report(constraint, plan.settings)
        )
    if read_class(schema):
        report["warnings"] = [each for each in report["warnings"] if each["code"] != MAY_REFUSE]
    if warnings := warnings_as_text(report):
        log.info("%s", warnings)


async def _report(constraint: Constraint, settings: BatchSettings) -> dict[str, Any]:
    from endstop.commands.check.command import report_on
    from endstop.grammar_cache.compile.for_upstreams import BYTES

    return await report_on(constraint, [], BYTES, settings)


async def _ask_for_report(operation: Extraction, remote: RemoteModel) -> dict[str, Any]:
    """The route takes only a constraint, and may refuse a chat's other fields."""
    fields = operation.request.fields
    body = {name: fields[name] for name in ConstraintBody.model_fields if name in fields}
    status, report = await remote.ask_once("/v1/grammars", body)
    if status in (404, 405):
        raise StartupError(
            "--url is not Endstop, so no row would be checked. Put a sidecar in front of it."
        )
    if status != 200:
        raise StartupError(report["error"]["message"])
    return report
