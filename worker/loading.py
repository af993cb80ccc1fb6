"""From a folder or a GGUF file to a running engine: choose a backend, and size the KV pool."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from endstop.contract.errors import StartupError
from endstop.contract.guide import GrammarSource
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.backend import TorchBackend
from endstop.worker.cuda.card import use_gpu
from endstop.worker.decode.choice import Choice
from endstop.worker.drafts.costs import measure_passes
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.drafts.proposer import Proposer
from endstop.worker.engine import Engine, LoadedModel
from endstop.worker.model.batch import Batch
from endstop.worker.model.configs.architectures import (
    check_float16,
    check_supported,
    context_length,
    text_model_config,
)
from endstop.worker.model.configs.reading import read_config
from endstop.worker.model.inspection import fill_kv_scales, state_layout
from endstop.worker.model.modules import ATTENTION
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.cache import CacheManager
from endstop.worker.schedule.hybrid_cache import HybridCacheManager
from endstop.worker.schedule.pages import PAGE
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.sizing import PoolSizer, PoolSizes, show_advice, show_bytes
from endstop.worker.step.core import EngineCore
from endstop.worker.vision_setup import open_vision
from endstop.worker.weights.adapters import read_adapter
from endstop.worker.weights.files import TensorFiles, Tensors
from endstop.worker.weights.formats import format_of
from endstop.worker.weights.layouts import MISTRAL, find_layout
from endstop.worker.weights.mistral import MistralTensors
from endstop.worker.weights.random import RandomTensors
from endstop.worker.weights.reader import WeightReader, meta_model_of
from endstop.worker.weights.rounding import ROUNDINGS


def load_engine(
    source: Path, vocabulary: Vocabulary, grammars: GrammarSource, options: WorkerOptions
) -> Engine:
    try:
        return Engine(lambda: load(source, vocabulary, options), grammars, options)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(
            "ran out of memory while loading the model; free some memory, or use a smaller "
            "or quantised model"
        ) from error


@torch.inference_mode()
def load(source: Path, vocabulary: Vocabulary, options: WorkerOptions) -> LoadedModel:
    config = read_config(source, options.config_format, options.max_model_len)
    check_supported(config)
    max_len = context_length(config, options.max_model_len)
    backend = choose_backend(options)
    torch.set_num_threads(backend.threads)

    dtype = backend.dtype(_stored_dtype(source, text_model_config(config), backend))
    if dtype == torch.float16 and not backend.computes_in_float32:
        check_float16(config)
    weights = open_weights(source, config, dtype, backend)
    width = weights.module.get_input_embeddings().num_embeddings
    layout, kind = state_layout(weights.module), weights.description
    vision = open_vision(source, config, dtype, backend)
    size, free = weights.size() + vision.weight_bytes, backend.free_memory()

    def smaller_weights() -> list[str]:
        return vision.ways_to_make_room() + rounded_weights()

    def rounded_weights() -> list[str]:
        if format_of(config, options.quantization) or options.quantization == "int4":
            return []
        rounding = type(backend)(replace(options, quantization="int4"))
        rounded = open_weights(source, config, dtype, rounding).size() + vision.weight_bytes
        if rounded >= free:
            return []
        return [f"pass --quantization int4, for weights of {show_bytes(rounded)}"]

    if size > free:
        raise StartupError(
            f"too little memory: the weights need {show_bytes(size)} and {show_bytes(free)} is free"
            + show_advice(smaller_weights())
        )
    backend.read_weights(weights, vision.read())
    shapes = weights.adaptable_shapes
    for_text_only = {each.name for each in weights.adapters if each.changes_tower}
    del weights

    page_bytes = backend.page_bytes(layout, dtype)
    sizer = PoolSizer(layout, page_bytes, max_len, backend.max_sequences, backend.max_tokens)
    pages, slots, max_len = _size_pools(
        backend, free - size, vision.working_bytes, sizer, smaller_weights
    )
    model = backend.model(layout, pages, slots)
    model.forward(Batch.dummy(1, len(layout.groups)))

    manager = HybridCacheManager if layout.recurrent else CacheManager
    cache = manager(
        layout,
        pages,
        slots,
        model.state.copy_page,
        backend.max_tokens,
        options.enable_prefix_caching,
    )
    scheduler: Scheduler[Choice] = vision.scheduler(cache, backend.max_sequences)
    unused = [token for token, data in enumerate(vocabulary.tokens) if not data]
    sampler = backend.sampler(min(width, len(vocabulary)), unused)
    drafter = None
    if options.drafts:
        costs = measure_passes(
            model, backend.wait, backend.max_tokens, min(max_len, scheduler.max_outputs)
        )
        drafter = Drafter(Proposer(vocabulary), costs)
    summary = (
        f"{kind} weights on {backend.description}, a context of {max_len:,} tokens, "
        f"KV pages for {pages // layout.windows.count(max(layout.windows)) * PAGE:,} "
        f"(up to {show_bytes(pages * page_bytes + slots * layout.slot_bytes)})"
    )
    core = EngineCore(model, scheduler, sampler, vocabulary, drafter, backend)
    core.adapters.for_text_only = for_text_only
    return LoadedModel(core, max_len, width, summary + vision.summary, shapes, vision.queue(core))


def choose_backend(options: WorkerOptions) -> TorchBackend:
    """Choose before the weights are fetched. Triton and Numba are imported only if needed."""
    backend = _backend_class(options)(options)
    if options.cpu_bfloat16_dot and not backend.has_bfloat16_dot:
        raise StartupError(
            "--cpu-bfloat16-dot needs the CPU kernels and a CPU with AVX-512 BF16. "
            "Leave the flag out."
        )
    return backend


def _backend_class(options: WorkerOptions) -> type[TorchBackend]:
    if options.device != "cpu" and use_gpu(asked=options.device == "cuda"):
        from endstop.worker.cuda.backend import TritonBackend

        return TritonBackend
    if options.cpu_kernels != "off":
        from endstop.worker.cpu.kernels.vectors import HAS_AVX2

        if HAS_AVX2 or options.cpu_kernels == "on":
            from endstop.worker.cpu.backend import KernelBackend

            return KernelBackend
    return TorchBackend


def open_weights(
    source: Path, config: Any, dtype: torch.dtype, backend: TorchBackend
) -> WeightReader:
    options, stored_format = backend.options, format_of(config, backend.options.quantization)
    meta_model = meta_model_of(text_model_config(config), ATTENTION)
    tensors: Tensors
    layout, is_gguf = None, source.is_file() and options.load_format != "dummy"
    if is_gguf:
        from endstop.worker.weights.gguf.header import read_header
        from endstop.worker.weights.gguf.tensors import GgufTensors

        tensors = GgufTensors(read_header(source), meta_model, backend.device)
    elif not (layout := find_layout(source, options.load_format, str(source))):
        if stored_format:
            raise StartupError(
                f"--load-format dummy can't make {stored_format.name} weights. Give it the "
                "unquantised model, with --quantization int4 or int8."
            )
        tensors = RandomTensors(meta_model, dtype, backend.device)
    else:
        tensors = TensorFiles(layout.files(source), backend.device)
    if layout is MISTRAL:
        tensors = MistralTensors(tensors, meta_model.config.head_dim, stored_format)
    rounding = None if stored_format else ROUNDINGS.get(options.quantization or "")
    adapters = [read_adapter(name, path) for name, path in options.adapters]
    if options.kv_cache_dtype == "fp8":
        fill_kv_scales(meta_model, tensors)
    weights = WeightReader(meta_model, tensors, dtype, stored_format, rounding, adapters)
    weights.keeps_float32 = is_gguf and backend.computes_in_float32
    weights.check_names()
    return weights


def _stored_dtype(source: Path, config: Any, backend: TorchBackend) -> torch.dtype:
    """Fall back on the files' dtype if the config names none, as params.json never does."""
    if isinstance(config.dtype, torch.dtype):
        return config.dtype
    layout = find_layout(source, backend.options.load_format, str(source))
    return TensorFiles(layout.files(source) if layout else (), backend.device).dtype()


def _size_pools(
    backend: TorchBackend,
    free: int,
    reserved: int,
    sizer: PoolSizer,
    smaller_weights: Callable[[], list[str]],
) -> PoolSizes:
    """`reserved` is the part of the free memory that images will need."""
    asked, free = backend.options.kv_cache_memory_bytes, max(free - reserved, 0)
    if asked and asked > free:
        raise StartupError(
            f"too little memory: --kv-cache-memory-bytes asks for {show_bytes(asked)} and "
            f"{show_bytes(free)} is free beside the weights"
        )
    context_asked = bool(backend.options.max_model_len)
    if asked:
        return sizer.divide(asked, context_asked, lambda: ["raise --kv-cache-memory-bytes"])
    room = backend.default_pool_bytes(free, sizer.wanted_bytes())
    if backend.device.type == "cuda":  # A GPU measures what is free, and ignores `free`.
        room = max(room - reserved, 0)
    return sizer.divide(
        room, context_asked, lambda: backend.ways_to_make_room() + smaller_weights()
    )
