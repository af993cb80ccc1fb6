"""The `endstop` command. Slow imports are deferred until a subcommand needs them."""

import difflib
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from endstop.config.base import PREFIX, Settings, variable
from endstop.config.batch_settings import BatchSettings
from endstop.config.fit_settings import FitSettings
from endstop.config.flags import Parser
from endstop.config.reading import CONFIG, LoadedSettings, read_settings
from endstop.config.settings import CheckSettings, ListenerSettings, ServeSettings, SidecarSettings
from endstop.config.vllm_flags import FLAGS, STRUCTURED_OUTPUTS
from endstop.contract.errors import EndstopError, StartupError, Unservable
from endstop.server.logs import start_logging

log = logging.getLogger("endstop")

S = TypeVar("S", bound=Settings)
L = TypeVar("L", bound=ListenerSettings)

_ADVICE = (
    "Serve it with vLLM, and run: endstop sidecar --upstream http://127.0.0.1:8000 --port 8001"
)


def build_parser() -> Parser:
    parser = Parser(
        prog="endstop",
        description="An OpenAI-compatible server whose structured output is valid, and ends.",
    )
    parser.add_argument("--version", action="version", version=f"endstop {version('endstop')}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{serve,sidecar,batch,eval,fit,check,precompile}"
    )

    def add_command(name: str, usage: str, summary: str) -> Parser:
        return commands.add_parser(
            name,
            prog=f"endstop {name}",
            usage=f"endstop {name} {usage} [flags]",
            help=summary,
            description=summary,
            epilog=f"Every flag is also a variable: --backend is {variable('backend')}.",
        )

    serve = add_command("serve", "[MODEL]", "Serve a model over HTTP.")
    serve.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model.")
    serve.add_settings(ServeSettings)

    sidecar = add_command(
        "sidecar", "--upstream URL", "Serve in front of vLLM, SGLang or llama.cpp."
    )
    sidecar.add_settings(SidecarSettings)

    batch = add_command(
        "batch",
        "INPUT --output FILE",
        "Turn documents, or the rows of a file, into a table or JSON.",
    )
    batch.add_argument(
        "input",
        metavar="INPUT",
        help="A folder or a quoted pattern of documents, or a CSV, Excel, JSON or Parquet file.",
    )
    batch.add_argument(
        "--output",
        metavar="FILE",
        required=True,
        help="A .xlsx, .csv, .parquet or .jsonl file. If it exists, the job resumes.",
    )

    evaluate = add_command(
        "eval", "INPUT", "Score a model, a prompt or a task against rows that have labels."
    )
    evaluate.add_argument(
        "--output",
        metavar="FILE",
        help="Keep the answers here, as `endstop batch` does. If it exists, they are used again.",
    )
    evaluate.add_argument("--json", action="store_true", help="Print the whole report as JSON.")

    fit = add_command(
        "fit", "INPUT --schema FILE --output FOLDER", "Fit a model to rows that have labels."
    )
    fit.add_argument("--output", metavar="FOLDER", required=True, help="Write the task here.")
    for scored in (evaluate, fit):
        scored.add_argument(
            "input", metavar="INPUT", help="A CSV, Excel, JSON or Parquet file of labelled rows."
        )
        scored.add_argument(
            "--labels",
            metavar="COLUMN",
            help="The column of right answers. By default each field has a column of its own name.",
        )
    for job, settings in ((batch, BatchSettings), (evaluate, BatchSettings), (fit, FitSettings)):
        job.add_argument(
            "--schema",
            metavar="FILE",
            required=job is fit,
            help="A schema, or a Pydantic class as module:Class.",
        )
        job.add_settings(settings)

    check = add_command("check", "FILE", "Say how a schema is enforced, and what to look out for.")
    check.add_argument(
        "file",
        metavar="FILE",
        help="A schema or response_format, or a Pydantic class as module:Class; - is stdin.",
    )
    check.add_argument(
        "--example",
        action="append",
        metavar="FILE",
        help="Say whether a model could write this text, and fail if not. May be repeated.",
    )
    check.add_argument("--json", action="store_true", help="Print the report as JSON.")
    check.add_settings(CheckSettings)

    summary = "Compile the CPU kernels for this machine, so that the first start is quick."
    commands.add_parser("precompile", prog="endstop precompile", help=summary, description=summary)
    return parser


def run(arguments: Sequence[str]) -> None:
    given = build_parser().read(arguments)
    command = given.pop("command")
    if command == "serve":
        serving = _started(read_settings(ServeSettings, given))

        from endstop.commands.serve import serve

        serve(serving)
    elif command == "sidecar":
        settings = _started(read_settings(SidecarSettings, given))

        from endstop.commands.sidecar import sidecar

        sidecar(settings)
    elif command == "batch":
        _batch(given)
    elif command == "eval":
        _eval(given)
    elif command == "fit":
        _fit(given)
    elif command == "precompile":
        if given:
            raise StartupError("precompile takes no arguments.")

        from endstop.worker.cpu.precompile import precompile

        precompile()
    else:
        _check(given)


def _batch(given: dict[str, Any]) -> None:
    files = given.pop("input"), given.pop("schema", None), Path(given.pop("output"))
    settings = _job_settings(BatchSettings, given)

    from endstop.commands.batch.command import batch

    if status := batch(*files, settings):
        sys.exit(status)


def _eval(given: dict[str, Any]) -> None:
    own = {name: given.pop(name, None) for name in ("schema", "labels", "output")}
    name, as_json = given.pop("input"), given.pop("json", False)
    settings = _job_settings(BatchSettings, given)

    from endstop.commands.batch.command import SOME_ROWS_FAILED
    from endstop.commands.eval.command import evaluate
    from endstop.commands.eval.report import as_json_text, as_text

    report = evaluate(name, settings, **own)
    _print(as_json_text(report) if as_json else as_text(report))
    if report.failed:
        sys.exit(SOME_ROWS_FAILED)


def _fit(given: dict[str, Any]) -> None:
    own = {name: given.pop(name, None) for name in ("schema", "labels", "output")}
    name = given.pop("input")
    settings = _job_settings(FitSettings, given)

    from endstop.commands.fit.command import fit

    _print(fit(name, settings, **own))


def _job_settings(kind: type[S], given: dict[str, Any]) -> S:
    reading = read_settings(kind, given)
    start_logging("text")
    reading.log_no_effect()
    return reading.settings


def _print(text: str) -> None:
    """The output is always UTF-8, since the locale's encoding may lack the user's characters."""
    sys.stdout.buffer.write(f"{text}\n".encode())


def _check(given: dict[str, Any]) -> None:
    from endstop.commands.check.command import check
    from endstop.commands.check.report import as_text

    file, examples, as_json = given.pop("file"), given.pop("example", ()), given.pop("json", False)
    report = check(file, read_settings(CheckSettings, given).settings, examples)
    _print(json.dumps(report, ensure_ascii=False, indent=2) if as_json else as_text(report))
    if not all(example["writable"] for example in report.get("examples", ())):
        sys.exit(1)


def _started(reading: LoadedSettings[L]) -> L:
    """Starts logging, and warns of misspelt variables and of flags that have no effect."""
    start_logging(reading.settings.log_format)
    _warn_of_misspelt_variables()
    reading.log_no_effect()
    return reading.settings


def main() -> None:
    # The imports create a million long-lived objects, and garbage collections would add seconds.
    gc.disable()
    # Exit at once during start-up: nothing needs saving, and an exception could hit any import.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: os._exit(128 + number))
    try:
        run(sys.argv[1:] or ["--help"])
    except EndstopError as error:
        message = error.message
        if isinstance(error, Unservable):
            message = f"{message.rstrip('.')}. {_ADVICE}"
        sys.exit("endstop: " + " ".join(message.splitlines()))
    except MemoryError:
        sys.exit("endstop: The process ran out of memory. Try a smaller model.")


def _warn_of_misspelt_variables() -> None:
    kinds = (ServeSettings, SidecarSettings, BatchSettings, FitSettings)
    known = [name for kind in kinds for name in kind.model_fields]
    for name in os.environ:
        setting = name.removeprefix(PREFIX).lower()
        if name.startswith(PREFIX) and setting not in {*known, *FLAGS, CONFIG, STRUCTURED_OUTPUTS}:
            for near in difflib.get_close_matches(setting, known, 1, 0.7):
                log.warning("%s is not a setting. Did you mean %s?", name, variable(near))
