"""Each upstream's own request fields that affect a reply, as read from its source code.

A field that only adds to the upstream's response isn't listed, since the sidecar writes its own.
Nor is a field that only some versions read, such as llama.cpp's `speculative.n_max`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Extensions:
    on_both_routes: tuple[str, ...] = ()
    only_in_chats: tuple[str, ...] = ()

    def has(self, name: str, in_chat: bool) -> bool:
        return name in self.on_both_routes or (in_chat and name in self.only_in_chats)


VLLM = Extensions(
    (
        *("allowed_token_ids", "bad_words", "repetition_detection", "watermarking", "vllm_xargs"),
        *("priority", "request_id", "session_id"),
    ),
    (
        *("chat_template", "documents", "include_reasoning"),
        *("media_io_kwargs", "mm_processor_kwargs"),
    ),
)
SGLANG = Extensions(
    (
        *("lora_path", "custom_logit_processor", "custom_params", "watermark"),
        *("priority", "rid", "session_id", "extra_key", "routed_dp_rank", "disagg_prefill_dp_rank"),
    ),
    (
        *("separate_reasoning", "reasoning", "thinking", "task", "input_ids"),
        *("images_config", "video_config", "mm_processor_kwargs", "doc_split_options"),
        *("max_dynamic_patch", "min_dynamic_patch", "use_audio_in_video"),
    ),
)
LLAMA_CPP = Extensions(
    (
        *("samplers", "backend_sampling", "min_keep", "top_n_sigma", "typical_p", "repeat_last_n"),
        *("xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
        *("dry_sequence_breakers", "mirostat", "mirostat_tau", "mirostat_eta"),
        *("adaptive_target", "adaptive_decay", "post_sampling_probs", "lora"),
        *("id_slot", "cache_prompt", "n_cache_reuse", "n_keep", "n_discard", "n_indent"),
        *("t_max_predict_ms", "preserved_tokens"),
    ),
    (
        *("reasoning_format", "reasoning_budget_message"),
        *("reasoning_budget_tokens", "thinking_budget_tokens"),
    ),
)
KNOWN_FIELDS = frozenset(
    name for each in (VLLM, SGLANG, LLAMA_CPP) for name in each.on_both_routes + each.only_in_chats
)
