"""Reads a body's sampling, stop and length fields, and checks them against the server's limits."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from endstop.contract.errors import BadRequest
from endstop.contract.request import PromptT, Request, Sampling, Stops
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.long_texts import Wanted
from endstop.gateway.protocol.request_bodies import ChatBody, GenerationBody

_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
)
# Dividing by less than this could overflow, and would pick the likeliest token anyway.
_LEAST_TEMPERATURE = 1e-5
MAX_LOGPROBS_HELD = 2**22
MAX_REPEATED_BYTES = 2**25
_BYTES_FOR_AN_ID = 32
_COUNTED_EXCESS = 65_536
"""Tokenising stops this far past the context."""


def read_sampling(body: GenerationBody, defaults: Sampling, vocabulary: Vocabulary) -> Sampling:
    given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
    if body.logit_bias:
        given["logit_bias"] = _logit_bias(body.logit_bias, vocabulary)
    sampling = replace(defaults, **given)
    if sampling.temperature < _LEAST_TEMPERATURE or sampling.top_p == 0:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    if not 0 <= sampling.top_k < len(vocabulary):
        sampling = replace(sampling, top_k=0)
    return sampling


def read_stops(body: GenerationBody) -> Stops:
    return Stops(
        strings=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
        token_ids=frozenset(body.stop_token_ids),
        include_in_output=body.include_stop_str_in_output,
        ignore_eos=body.ignore_eos,
        min_tokens=body.min_tokens,
    )


def default_stops(body: GenerationBody, options: GatewayOptions) -> tuple[str, ...]:
    return () if "stop" in body.model_fields_set or body.ignore_eos else options.stop_strings


def check_token_ids(ids: Collection[int], vocabulary: Vocabulary, param: str) -> None:
    if ids and (min(ids) < 0 or max(ids) >= len(vocabulary)):
        raise BadRequest(f"Token ids in {param} must be from 0 to {len(vocabulary) - 1}.", param)


def check_limits(body: GenerationBody, prompts: int, options: GatewayOptions) -> None:
    if body.n > options.max_n:
        raise BadRequest(f"n may be at most {options.max_n}.", "n")
    if prompts * body.n > options.max_choices:
        raise BadRequest(
            f"{prompts} prompts times n={body.n} is over the limit of {options.max_choices} "
            "choices in one request.",
            "prompt",
        )
    if body.length_penalty != 1 and not body.use_beam_search:
        raise BadRequest("length_penalty needs use_beam_search: true.", "length_penalty")
    if body.stream_options and not body.stream:
        raise BadRequest("stream_options needs stream: true.", "stream_options")
    if body.truncate_prompt_tokens == 0:
        raise BadRequest(
            "truncate_prompt_tokens must be positive, or -1 for as many as fit.",
            "truncate_prompt_tokens",
        )


def check_logprobs(alternatives: int | None, param: str, options: GatewayOptions) -> None:
    if alternatives and alternatives > options.max_logprobs:
        raise BadRequest(f"{param} may be at most {options.max_logprobs}.", param)


def within_limits(
    body: GenerationBody, requests: Sequence[Request[PromptT]]
) -> Sequence[Request[PromptT]]:
    """Bounds the products of fields. A budget that the caller left open is cut to fit."""
    first = requests[0]
    ids = len(body.logit_bias) + len(body.stop_token_ids) + sum(map(len, first.options))
    texts = len(body.structured_outputs.source or "") + len(first.plan.source if first.plan else "")
    if (len(requests) - 1) * (_BYTES_FOR_AN_ID * ids + texts) > MAX_REPEATED_BYTES:
        raise BadRequest(
            "Each prompt takes a copy of the grammar, source, logit_bias and stop_token_ids, and "
            f"together those are over {MAX_REPEATED_BYTES >> 20} MiB. Send fewer prompts at once.",
            "prompt",
        )
    if first.logprobs is None:
        return requests
    room = MAX_LOGPROBS_HELD // (body.n * (1 + first.logprobs))
    room -= sum(len(r.prompt) for r in requests if r.score_prompt and isinstance(r.prompt, tuple))
    if room >= (0 if first.stream else sum(each.max_tokens for each in requests)):
        return requests
    is_open = body.max_tokens is None and body.max_completion_tokens is None
    if is_open and (budget := room // len(requests)) >= max(body.min_tokens, 1):
        return [replace(each, max_tokens=min(each.max_tokens, budget)) for each in requests]
    raise BadRequest(
        f"The reply could hold over {MAX_LOGPROBS_HELD} logprobs: its tokens, echoed ones too, "
        "times n, times the alternatives. Ask for fewer.",
        "logprobs",
    )


def wanted_tokens(body: GenerationBody, context: int) -> Wanted:
    if body.truncate_prompt_tokens is None:
        return Wanted(context + _COUNTED_EXCESS)
    keep = body.truncate_prompt_tokens if body.truncate_prompt_tokens > 0 else context
    return Wanted(min(keep, context + _COUNTED_EXCESS), body.truncation_side == "left")


def read_top_logprobs(body: ChatBody, options: GatewayOptions) -> int | None:
    if body.top_logprobs and not body.logprobs:
        raise BadRequest("top_logprobs needs logprobs: true.", "top_logprobs")
    check_logprobs(body.top_logprobs, "top_logprobs", options)
    return body.top_logprobs if body.logprobs else None


def fit_context(
    body: GenerationBody, prompt: list[int], param: str, context: int, default_max_tokens: int
) -> tuple[tuple[int, ...], int]:
    """The prompt, truncated if the caller allows it, and the reply's budget."""
    if body.max_completion_tokens is None:
        budget_param, budget = "max_tokens", body.max_tokens
    else:
        budget_param, budget = "max_completion_tokens", body.max_completion_tokens
    if budget == 0 and not body.echo:
        raise BadRequest(f"{budget_param} must be at least 1, unless echo is set.", budget_param)
    if not prompt:
        raise BadRequest("The prompt has no tokens.", param)

    least = max(1, body.min_tokens) if budget is None else budget
    if (keep := body.truncate_prompt_tokens) is not None:
        keep = max(1, context - least) if keep == -1 else keep
        prompt = prompt[-keep:] if body.truncation_side == "left" else prompt[:keep]

    room = context - len(prompt)
    if room < min(1, least):
        about = "at least " * (room < -_COUNTED_EXCESS)
        raise too_long(f"the prompt has {about}{len(prompt)}", context, param)
    if budget is None:
        budget = min(room, max(default_max_tokens, least))
    elif budget > room:
        excess = f"the prompt has {len(prompt)} and {budget_param} is {budget}"
        raise too_long(excess, context, budget_param)
    if body.min_tokens > budget:
        raise BadRequest(f"min_tokens is more than the budget of {budget} tokens.", "min_tokens")
    return tuple(prompt), budget


def too_long(excess: str, context: int, param: str) -> BadRequest:
    # Clients look for "maximum context length" and for this code to decide to shorten a prompt.
    return BadRequest(
        f"This model's maximum context length is {context} tokens, reply included, but {excess}.",
        param,
        "context_length_exceeded",
    )


def _logit_bias(given: dict[str, float], vocabulary: Vocabulary) -> tuple[tuple[int, float], ...]:
    try:
        biases = {int(token): bias for token, bias in given.items()}
    except ValueError:
        raise BadRequest("The keys of logit_bias must be token ids.", "logit_bias") from None
    check_token_ids(biases, vocabulary, "logit_bias")
    return tuple(biases.items())
