"""Each kind of upstream's names for fields, and the fields that it would silently ignore."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.contract.request import ForwardedChat, ForwardedPrompt
from endstop.gateway.upstream.client.extensions import LLAMA_CPP, SGLANG, VLLM, Extensions
from endstop.grammar_cache.backends.interface import LARK_MARK

NO_THINKING = {"enable_thinking": False, "thinking": False}
_MARK = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ONLY_VLLM = (
    "add_generation_prompt",
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "thinking_token_budget",
    "use_beam_search",
    *("allowed_token_ids", "bad_words", "logits_processors", "repetition_detection"),
    *("watermarking", "vllm_xargs", "include_reasoning", "chat_template", "documents", "suffix"),
)


def marks_in(text: str) -> tuple[str, ...]:
    """Find the parts of a text that look like special tokens."""
    return tuple(dict.fromkeys(_MARK.findall(text)))


@dataclass(frozen=True)
class Dialect:
    name: str
    grammar_field: str | None = None
    """The field for GBNF. None means `structured_outputs.grammar`, which takes Lark too."""
    grammar_options: Mapping[str, Any] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    always: Mapping[str, Any] = field(default_factory=dict)
    rest_of_context: int | None = None
    """The `max_tokens` that asks /v1/completions for the rest of the context."""
    needs_budget: bool = False
    """True if a null `max_tokens` may mean 16, so that the sidecar must compute the budget."""
    tokenizes: bool = True
    """True if the server has /tokenize and /detokenize in the same shape as ours."""
    applies_template: bool = False
    """True if the server has llama.cpp's /apply-template and /tokenize."""
    uncounted: tuple[str, ...] = ()
    """The fields that can change a chat's prompt, but that the server's /tokenize doesn't read."""
    marks_field: str | None = None
    """The field that lists special tokens to keep in the text. With None, it is all or none."""
    with_special_tokens: Mapping[str, Any] = field(default_factory=dict)
    reasons_under_grammar: bool = True
    """True if the server applies a chat's grammar only after the reasoning has ended."""
    extensions: Extensions = field(default_factory=Extensions)
    checks_names: bool = True
    """True if the server refuses an unknown model. Otherwise its base model would answer."""
    default_name: str | None = None
    """An alias of the base model that /v1/models doesn't list."""
    adapter_after_colon: bool = False
    """True if a LoRA adapter must be named as BASE:ADAPTER."""
    settings_route: str | None = None

    def request(self, prompt: ForwardedPrompt, grammar: str | None) -> tuple[str, dict[str, Any]]:
        """Return the path and the request body to post. `grammar` is a plan's source."""
        fields = prompt.fields
        if lacking := [name for name in self.lacks if name in fields]:
            raise self.cannot(f"doesn't support {lacking[0]}", lacking[0])
        body = {self.renames.get(name, name): value for name, value in fields.items()}
        if isinstance(prompt, ForwardedChat):
            path, body["messages"] = "v1/chat/completions", prompt.messages
        else:
            path, body["prompt"] = "v1/completions", prompt.text
            body.setdefault("max_tokens", self.rest_of_context)
        if grammar:
            if not self.grammar_field:
                text = grammar.removesuffix(LARK_MARK)
                body["structured_outputs"] = {"grammar": text, **self.grammar_options}
            elif grammar.endswith(LARK_MARK):
                raise self.cannot("reads GBNF and not Lark", "grammar")
            else:
                body[self.grammar_field] = grammar
            if isinstance(prompt, ForwardedChat) and not self.reasons_under_grammar:
                variables = {**body.get("chat_template_kwargs", {}), **NO_THINKING}
                body |= {"chat_template_kwargs": variables, "reasoning_format": "none"}
            # At a grammar's end, ignore_eos makes vLLM fail the request and llama.cpp crash.
            if body.pop("ignore_eos", False):
                if "min_tokens" in self.lacks:
                    raise self.cannot("can't take ignore_eos under a constraint", "ignore_eos")
                body["min_tokens"] = body.get("max_tokens") or body.get("min_tokens", 0)
        if self.marks_field and (marks := (*prompt.marks, *prompt.stop_tokens.values())):
            body[self.marks_field] = marks
        elif prompt.marks:
            body |= {"skip_special_tokens": False, **self.with_special_tokens}
        if prompt.stop_tokens and not self.marks_field:
            body["stop_token_ids"] = [*body.get("stop_token_ids", ()), *prompt.stop_tokens]
        # Ask for usage in every chunk, since we may disconnect before the last one.
        counts = {"include_usage": True, "continuous_usage_stats": True}
        return path, body | {"stream": True, "stream_options": counts, **self.always}

    def isolated(self, fields: Mapping[str, Any], salt: str, several_keys: bool) -> dict[str, Any]:
        """Add the fields that keep a request from reusing a prefix cached under another salt."""
        if "cache_salt" not in self.lacks:
            return {**fields, "cache_salt": salt} if salt else {**fields}
        if not several_keys:
            return {**fields}
        # llama.cpp has one prefix cache for all callers, so the request must bypass it.
        if fields.get("cache_prompt"):
            raise self.cannot(
                "can't keep one API key's cached prompts from another", "cache_prompt"
            )
        return {**fields, "cache_prompt": False}

    def cannot(self, reason: str, param: str | None) -> BadRequest:
        return BadRequest(f"The upstream, {self.name}, {reason}.", param, "unsupported_parameter")


DIALECTS: dict[str, Dialect] = {
    "vllm": Dialect(
        "vLLM",
        needs_budget=True,
        uncounted=("reasoning_effort", "documents"),
        with_special_tokens={"spaces_between_special_tokens": False},
        extensions=VLLM,
    ),
    # The sidecar closes documents itself, or it couldn't tell a filler from a generated value.
    "endstop": Dialect("Endstop", grammar_options={"on_length": "truncate"}),
    "sglang": Dialect(
        "SGLang",
        "ebnf",
        lacks=_ONLY_VLLM,
        renames={"include_stop_str_in_output": "no_stop_trim"},
        rest_of_context=2048,  # No value means "the rest" to SGLang.
        with_special_tokens={"spaces_between_special_tokens": False},
        tokenizes=False,
        extensions=SGLANG,
        checks_names=False,
        default_name="default",
        adapter_after_colon=True,
        settings_route="server_info",
    ),
    "llamacpp": Dialect(
        "llama.cpp",
        "grammar",
        lacks=(
            *_ONLY_VLLM,
            *("continue_final_message", "min_tokens", "stop_token_ids"),
            *("skip_special_tokens", "cache_salt"),
        ),
        renames={"repetition_penalty": "repeat_penalty"},
        always={"timings_per_token": True},
        rest_of_context=-1,
        marks_field="preserved_tokens",
        reasons_under_grammar=False,
        tokenizes=False,
        applies_template=True,
        extensions=LLAMA_CPP,
        checks_names=False,
    ),
}
"""The keys are the values of `owned_by` in /v1/models."""
