"""Builds the parts of a server from its settings. Each step blocks, and may raise `StartupError`.

A gateway needs `open_model`, `start_grammars` and `make_pipeline`, which fetch no weights.
A worker needs the first two and `start_engine`. The modules that import torch are imported inside
the functions, so that a bad setting is reported at once.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endstop.checkpoint import generation_config, pretrained
from endstop.checkpoint.adapters import check_adapters, find_adapters
from endstop.checkpoint.base_model import LoadedBase
from endstop.checkpoint.hub import Checkpoint, find_checkpoint
from endstop.checkpoint.task_folder import read_task
from endstop.checkpoint.tasks import read_tasks, task_adapters, with_base_model
from endstop.checkpoint.tensor_names import check_tensor_names
from endstop.checkpoint.tokenizers import load_tokenizer
from endstop.config.settings import ConstraintSettings, ServeSettings
from endstop.contract.errors import BadRequest, StartupError
from endstop.contract.events import TokenSource
from endstop.contract.guide import GrammarSource
from endstop.contract.request import TokenPrompt
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.chat.chat_template import Template
from endstop.gateway.prepare.tokenizer import AsyncTokenizer, Tokenizer
from endstop.gateway.tasks.task import Task, fingerprints
from endstop.grammar_cache.compile.whitespace import check_whitespace
from endstop.grammar_cache.options import CacheOptions
from endstop.images.processor import ImageProcessor, NoImages, open_processor
from endstop.worker.model.configs.architectures import check_supported, context_length
from endstop.worker.options import WorkerOptions

if TYPE_CHECKING:
    from endstop.gateway.generate.grammars import Grammars
    from endstop.gateway.generate.pipeline import Pipeline
    from endstop.grammar_cache.cache import GrammarCache
    from endstop.worker.engine import Engine

log = logging.getLogger("endstop")


@dataclass(frozen=True)
class WorkerAssets:
    """What a worker needs to know of a model. This part can be sent to another process."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary
    base: LoadedBase
    tasks: Mapping[str, Task]


@dataclass(frozen=True)
class ModelAssets(WorkerAssets):
    """Everything about a model except its weights."""

    tokenizer: Tokenizer
    template: Callable[[AsyncTokenizer], Template]
    can_chat: bool
    defaults: generation_config.GenerationDefaults
    images: ImageProcessor | NoImages

    def for_worker(self) -> WorkerAssets:
        return WorkerAssets(self.checkpoint, self.vocabulary, self.base, self.tasks)


def check_whitespace_setting(settings: ConstraintSettings) -> None:
    if settings.whitespace_pattern is not None:
        try:
            check_whitespace(settings.whitespace_pattern)
        except BadRequest as error:
            cause = error.message.removeprefix("whitespace_pattern ")
            raise StartupError(f"--whitespace-pattern {cause}") from None


def open_model(settings: ServeSettings) -> ModelAssets:
    """Reads the config and tokenizer, and runs each check that needs no weights, cheapest first."""
    check_whitespace_setting(settings)
    settings, tasks = with_base_model(settings), read_tasks(settings)
    template = settings.chat_template and pretrained.read_chat_template(settings.chat_template)
    checkpoint = find_checkpoint(
        settings.model, settings.revision, settings.trust_remote_code, settings.download_dir
    )
    defaults = generation_config.read_generation_defaults(
        settings.generation_config, checkpoint, settings.override_generation_config
    )

    log.info("Reading the config and tokenizer of %s", settings.model)
    config = pretrained.load_config(
        checkpoint, settings.worker.config_format, settings.worker.max_model_len
    )
    check_supported(config)

    from endstop.worker.weights.formats import format_of

    format_of(config, settings.worker.quantization)
    base = LoadedBase(checkpoint, settings.worker.load_format)
    if tasks and base.is_fetched:
        base.check(tasks)
    check_adapters(_adapters(settings, tasks), config)
    max_model_len = context_length(config, settings.worker.max_model_len)
    loaded = load_tokenizer(settings, checkpoint, config.model_type, settings.gateway, template)
    if tasks and not loaded.can_chat:
        raise StartupError(f"{settings.model} has no chat template, which a task needs.")
    vocabulary = pretrained.load_vocabulary(loaded, config, defaults.eos)
    check_tensor_names(settings, checkpoint, config)
    generation_config.warn_of_ignored(defaults.ignored, max_model_len)
    images = _image_processor(settings, checkpoint, config, loaded.tokenizer)
    return ModelAssets(
        checkpoint,
        vocabulary,
        base,
        tasks,
        loaded.tokenizer,
        partial(loaded.template, images=images if isinstance(images, ImageProcessor) else None),
        loaded.can_chat,
        defaults,
        images,
    )


def _image_processor(
    settings: ServeSettings, checkpoint: Checkpoint, config: Any, tokenizer: Tokenizer
) -> ImageProcessor | NoImages:
    options = settings.worker
    images = open_processor(
        checkpoint.path, config, options.language_model_only, options.mm_processor_kwargs
    )
    if isinstance(images, ImageProcessor):
        found = tokenizer.convert_ids_to_tokens([images.token_id])
        if found != [images.family.token]:
            return NoImages(
                f"its tokenizer doesn't have {images.family.token} as {images.token_id}"
            )
    return images


def start_grammars(settings: ServeSettings, model: WorkerAssets) -> "GrammarCache":
    """Call this before `start_engine`, so that the fork server starts while the weights load."""
    from endstop.grammar_cache.cache import GrammarCache

    return GrammarCache(model.vocabulary, settings.options(CacheOptions))


def start_engine(settings: ServeSettings, model: WorkerAssets, grammars: GrammarSource) -> "Engine":
    from endstop.worker.loading import choose_backend, load_engine

    options = settings.options(WorkerOptions, adapters=_adapters(settings, model.tasks))
    choose_backend(options)
    model.checkpoint.fetch_weights(settings.worker.load_format)
    model.base.check(model.tasks)
    log.info("Loading the weights")
    engine = load_engine(model.checkpoint.path, model.vocabulary, grammars, options)
    log.info("%s", engine.summary)
    return engine


def make_pipeline(
    settings: ServeSettings,
    model: ModelAssets,
    max_model_len: int,
    source: TokenSource,
    grammars: "Grammars",
    logs_abilities: bool = True,
) -> "Pipeline[TokenPrompt]":
    """`logs_abilities` says how the chat template writes tool calls and reasoning."""
    from endstop.gateway.generate.pipeline import Pipeline
    from endstop.gateway.prepare.models import ServedModels
    from endstop.gateway.prepare.token_encoder import TokenEncoder

    adapters = {each.name: each.base_model_name for each in settings.lora_modules}
    adapters |= {name: None for name, task in model.tasks.items() if task.method == "adapter"}
    options = settings.options(
        GatewayOptions,
        model_names=settings.served_model_name or (model.checkpoint.name,),
        adapters=adapters,
        max_model_len=max_model_len,
        sampling=model.defaults.sampling,
        stop_strings=model.defaults.stop_strings,
        default_max_tokens=settings.gateway.default_max_tokens or model.defaults.max_tokens,
    )
    if (
        isinstance(model.images, ImageProcessor)
        and "max_body_bytes" not in settings.model_fields_set
    ):
        # A phone's 50-megapixel photo can be 20 MB in base64.
        options = replace(options, max_body_bytes=4 * options.max_body_bytes)
    tokenizer = AsyncTokenizer(model.tokenizer)
    encoder = TokenEncoder(
        options, tokenizer, model.template(tokenizer), model.vocabulary, model.images
    )
    if model.can_chat and logs_abilities:
        encoder.renderer.log_summary()
    models = ServedModels(options, fingerprints(model.tasks))
    return Pipeline(options, models, encoder, source, grammars, model.tasks)


async def add_task(
    model: ModelAssets, engine: "Engine", pipeline: "Pipeline[TokenPrompt]", folder: Path
) -> str:
    """Serves one more task while requests run, and returns the `model` that a request gives for it.

    Each call makes a new name, so a task that was fitted again shares no cache with its old self.
    The folder isn't read again afterwards.
    """
    task, name = read_task(folder), f"{folder.name}-{secrets.token_hex(4)}"
    await asyncio.to_thread(model.base.check, {str(folder): task})
    if task.method == "adapter":
        await engine.add_adapter(name, folder)
        adapters = {**pipeline.options.adapters, name: None}
        pipeline.options = replace(pipeline.options, adapters=adapters)
    _serve_tasks(pipeline, {**pipeline.tasks, name: task})
    return name


async def remove_task(engine: "Engine", pipeline: "Pipeline[TokenPrompt]", name: str) -> None:
    """Frees a task that `add_task` added. Call this once its requests have ended."""
    adapters = {key: parent for key, parent in pipeline.options.adapters.items() if key != name}
    pipeline.options, removed = replace(pipeline.options, adapters=adapters), pipeline.tasks[name]
    _serve_tasks(pipeline, {key: task for key, task in pipeline.tasks.items() if key != name})
    if removed.method == "adapter":
        await engine.remove_adapter(name)


def _serve_tasks(pipeline: "Pipeline[TokenPrompt]", tasks: Mapping[str, Task]) -> None:
    from endstop.gateway.prepare.models import ServedModels

    pipeline.tasks, pipeline.models = tasks, ServedModels(pipeline.options, fingerprints(tasks))


def _adapters(settings: ServeSettings, tasks: Mapping[str, Task]) -> tuple[tuple[str, Path], ...]:
    return find_adapters(settings) + task_adapters(settings, tasks)
