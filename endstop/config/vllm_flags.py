"""vLLM's flags that aren't settings of ours, and what each means here.

A flag has no effect only at the values for which callers get what they would from vLLM: the same
routes, replies and protection.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from endstop.config.setting_kinds import as_switch
from endstop.config.vllm_tuning_flags import TUNING, Words

_Test = Callable[[Any, Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Inert:
    """It is taken, and listed in the log, if `harmless(value, all values)`. If not, refused."""

    words: Words
    harmless: _Test
    lacking: str = ""


@dataclass(frozen=True)
class Alias:
    words: Words
    name: str


def _lacks(feature: str, **flags: bool | str | _Test) -> dict[str, Inert]:
    """Each flag has its harmless values: a switch's position, words, or a test."""

    def row(harmless: bool | str | _Test) -> Inert:
        if isinstance(harmless, bool):
            return Inert("none", lambda value, _: as_switch(value) is harmless, feature)
        if isinstance(harmless, str):
            unset = ("", "none", "{}", "[]", "()")
            words = (*harmless.split(), *unset)
            return Inert("one", lambda value, _: _word(value) in words, feature)
        return Inert("one", harmless, feature)

    return {name: row(harmless) for name, harmless in flags.items()}


def _word(value: Any) -> str:
    return str(value).strip().lower().removesuffix(".0")


def _allows_no_media(limits: Any, _: Mapping[str, Any]) -> bool:
    """It is `{"image": 0}` or, in older releases, `image=0`."""
    return not re.search("[1-9]", str(limits))


def _is_the_models(revision: Any, others: Mapping[str, Any]) -> bool:
    own = None if others.get("tokenizer") else others.get("revision")
    return bool(revision == (own or "main"))


FLAGS: dict[str, Inert | Alias] = {
    "guided_decoding_backend": Alias("one", "backend"),
    "guided_decoding_disable_any_whitespace": Alias("none", "disable_any_whitespace"),
    "guided_decoding_disable_additional_properties": Alias("none", "disable_additional_properties"),
    "device_memory_utilization": Alias("one", "gpu_memory_utilization"),
    "max_num_active_seqs": Alias("one", "max_num_seqs"),
    # vLLM takes any unambiguous start of a flag. These are the ones that its own pages use.
    "kv_cache_memory": Alias("one", "kv_cache_memory_bytes"),
    "tensor_parallel": Alias("one", "tensor_parallel_size"),
    **{name: Inert(words, lambda value, others: True) for name, words in TUNING.items()},
    **_lacks("tensor parallelism", tensor_parallel_size="1"),
    **_lacks("pipeline parallelism", pipeline_parallel_size="1"),
    **_lacks(
        "context parallelism", decode_context_parallel_size="1", prefill_context_parallel_size="1"
    ),
    **_lacks(
        "vLLM's data parallelism (use --ray --replicas N)",
        data_parallel_size="1",
        data_parallel_size_local="1",
        data_parallel_rank="0",
        data_parallel_start_rank="0",
        data_parallel_hybrid_lb=False,
        data_parallel_external_lb=False,
        data_parallel_multi_port_external_lb=False,
        enable_elastic_ep=False,
        enable_fault_tolerance=False,
        fault_tolerance_config="",
    ),
    **_lacks(
        "one model on several machines",
        nnodes="1",
        node_rank="0",
        headless=False,
        distributed_executor_backend="uni mp ray",
    ),
    **_lacks("several servers on one port (use --ray --gateways N)", api_server_count="1"),
    **_lacks(
        "choosing devices by flag (use CUDA_VISIBLE_DEVICES or numactl)",
        device_ids="",
        numa_bind=False,
        numa_bind_nodes="",
        numa_bind_cpus="",
    ),
    **_lacks("a quantised KV cache", kv_cache_dtype="auto bfloat16 float16"),
    **_lacks("a KV pool sized in blocks (use --kv-cache-memory-bytes)", num_gpu_blocks_override=""),
    **_lacks("offloading", cpu_offload_gb="0", offload_group_size="0", kv_offloading_size="0"),
    **_lacks(
        "moving caches or weights between servers",
        kv_transfer_config="",
        kv_events_config="",
        ec_transfer_config="",
        ec_manager_config="",
        weight_transfer_config="",
        enable_scale_out=False,
    ),
    **_lacks("sleep mode", enable_sleep_mode=False),
    **_lacks("priorities", scheduling_policy="fcfs"),
    **_lacks(
        "these limits (use --max-queue and --max-concurrent-requests)",
        max_num_queued_reqs="",
        max_num_queued_tokens="",
    ),
    **_lacks(
        "overriding the model's config (edit config.json in a copy of its folder)",
        hf_overrides="",
        hf_config_path="",
        rope_scaling="",
        rope_theta="",
        quantization_config="",
        disable_sliding_window=False,
    ),
    **_lacks(
        "a tokenizer at another revision than the model's",
        tokenizer_revision=_is_the_models,
        code_revision=_is_the_models,
    ),
    **_lacks("a token among the flags (set HF_TOKEN)", hf_token="true"),
    **_lacks(
        "tasks other than generating text",
        task="auto generate",
        runner="auto generate",
        convert="auto",
        pooler_config="",
        override_pooler_config="",
        diffusion_config="",
    ),
    **_lacks(
        "images, audio or video",
        limit_mm_per_prompt=_allows_no_media,
        allowed_local_media_path="",
        enable_mm_embeds=False,
        mm_encoder_only=False,
        default_mm_loras="",
    ),
    **_lacks("embeddings as prompts", enable_prompt_embeds=False),
    **_lacks("serving without a tokenizer", skip_tokenizer_init=False, tokens_only=False),
    **_lacks("changing how an adapter is applied", lora_dtype="auto", lora_target_modules=""),
    **_lacks("prompt adapters", enable_prompt_adapter=False, prompt_adapters=""),
    **_lacks(
        "vLLM's plugins",
        model_impl="auto vllm transformers",
        model_class_overrides="",
        logits_processors="",
        logits_processor_pattern="",
        io_processor_plugin="",
        tool_parser_plugin="",
        reasoning_parser_plugin="",
        middleware="",
        scheduler_cls="",
        worker_cls="auto",
        worker_extension_cls="",
        additional_config="",
        engram_config="",
    ),
    **_lacks("running tools on the server", tool_server=""),
    **_lacks("watermarks", watermark_config=""),
    **_lacks("constraints on reasoning", enable_in_reasoning=False),
    **_lacks("other markers of reasoning than --reasoning-parser's", reasoning_config=""),
    **_lacks("templates that need content in parts", chat_template_content_format="auto string"),
    **_lacks("a template in a request", trust_request_chat_template=False),
    **_lacks("showing tools under tool_choice none", exclude_tools_when_tool_choice_none=True),
    **_lacks(
        "this change to replies",
        logprobs_mode="raw_logprobs",
        response_role="assistant",
        return_tokens_as_token_ids=False,
        return_sampling_mask=False,
        enable_return_routed_experts=False,
        aux_output_config="",
        enable_trace_replay=False,
        enable_force_include_usage=False,
        enable_per_request_metrics=False,
        per_request_spec_decode_metrics="",
        fingerprint_mode="",
        fingerprint_value="",
        sse_keep_alive_interval="0",
    ),
    **_lacks(
        "this change to the routes",
        disable_fastapi_docs=False,
        enable_server_load_tracking=False,
        enable_tokenizer_info_endpoint=False,
    ),
    **_lacks(
        "this option of TLS (put a proxy in front)",
        ssl_ca_certs="",
        ssl_ciphers="",
        ssl_cert_reqs="0",
        enable_ssl_refresh=False,
    ),
    **_lacks("cookies across origins", allow_credentials=False),
    **_lacks("gRPC", grpc=False, grpc_port=""),
    **_lacks("Unix sockets", uds=""),
    **_lacks(
        "this change to the log",
        log_level="info",
        logging_config="",
        log_config_file="",
        enable_log_outputs=False,
        enable_logging_iteration_details=False,
    ),
    **_lacks(
        "detailed traces or profiling",
        collect_detailed_traces="",
        profiler_config="",
        enable_layerwise_nvtx_tracing=False,
        ray_workers_use_nsight=False,
    ),
    **_lacks(
        "these metrics",
        kv_cache_metrics=False,
        cudagraph_metrics=False,
        enable_mfu_metrics=False,
        custom_histogram_buckets="",
    ),
}

STRUCTURED_OUTPUTS = "structured_outputs_config"
STRUCTURED_OUTPUTS_KEYS = {
    "backend": "backend",
    "disable_any_whitespace": "disable_any_whitespace",
    "disable_additional_properties": "disable_additional_properties",
    "whitespace_pattern": "whitespace_pattern",
    "reasoning_parser": "reasoning_parser",
    "reasoning_parser_plugin": "reasoning_parser_plugin",
    "enable_in_reasoning": "enable_in_reasoning",
    "disable_fallback": "guided_decoding_disable_fallback",
}
"""The setting or flag that each key of --structured-outputs-config stands for."""

BACKEND_OPTIONS = {
    "disable-any-whitespace": "disable_any_whitespace",
    "no-additional-properties": "disable_additional_properties",
    "no-fallback": "guided_decoding_disable_fallback",
}
"""Older releases spell these switches as in `--guided-decoding-backend xgrammar:no-fallback`."""

SHORT = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "api_server_count": "-asc",
    "optimization_level": "-O",
    "compilation_config": "-cc",
    "speculative_config": "-sc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
}
