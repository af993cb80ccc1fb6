"""Reads a request body once, into the plain `RequestParams` that the pipeline works from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from endstop.contract.constraint import JsonSchema, Literals
from endstop.contract.errors import BadRequest
from endstop.contract.request import BeamOptions, Sampling, Stops
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.constraints import RequestedConstraint
from endstop.gateway.protocol.callers import scoped
from endstop.gateway.protocol.request_bodies import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    StreamOptions,
    StructuredOutputs,
)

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
# OpenAI's default for /v1/completions. It doesn't apply under a constraint.
_COMPLETION_MAX_TOKENS = 16


@dataclass(frozen=True)
class RequestParams:
    """All that a request asks for, apart from its prompts."""

    model: str | None
    n: int
    samplings: Sequence[Sampling]
    """One for each prompt, since each may get a seed of its own."""
    beam_search: BeamOptions | None
    stops: Stops
    default_stops: tuple[str, ...]
    """The generation config's stop strings, if the request has no `stop`."""
    max_tokens: int | None
    max_tokens_param: str
    """The field that gave `max_tokens`, for errors about it."""
    max_tokens_is_ceiling: bool
    """True if `max_tokens` is lowered to fit the context, instead of being refused."""
    default_max_tokens: int | None
    """The route's own default, if it has one. The server's default applies too."""
    truncate_prompt_tokens: int | None
    truncate_left: bool
    logprobs: int | None
    echo: bool
    score_prompt: bool
    continues_prompt: bool
    skip_special_tokens: bool
    stream_options: StreamOptions | None
    """None unless the caller asked for a stream."""
    cache_salt: str
    constraint: RequestedConstraint | None
    structured_outputs: StructuredOutputs
    listed_token_ids: int
    """The number of ids in `logit_bias` and `stop_token_ids`."""

    @property
    def with_tools(self) -> bool:
        return bool(self.constraint and self.constraint.tools)


def read_params(
    body: GenerationBody,
    options: GatewayOptions,
    samplings: Sequence[Sampling],
    logprobs: int | None,
    constraint: RequestedConstraint | None,
) -> RequestParams:
    is_chat = isinstance(body, ChatBody)
    _check_options_apply(body.structured_outputs, constraint, is_chat)
    budget_param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    has_own_stops = "stop" in body.model_fields_set or body.ignore_eos
    is_unlimited = is_chat or constraint or (body.n_predict or 0) < 0
    return RequestParams(
        model=body.model,
        n=body.n,
        samplings=samplings,
        beam_search=BeamOptions(body.length_penalty) if body.use_beam_search else None,
        stops=Stops(
            strings=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
            token_ids=frozenset(body.stop_token_ids),
            include_in_output=body.include_stop_str_in_output,
            ignore_eos=body.ignore_eos,
            min_tokens=body.min_tokens,
        ),
        default_stops=() if has_own_stops else options.stop_strings,
        max_tokens=getattr(body, budget_param),
        max_tokens_param=budget_param,
        # With -1, it is the prompt that is cut to fit.
        max_tokens_is_ceiling=body.has_ceilings and body.truncate_prompt_tokens != -1,
        default_max_tokens=None if is_unlimited else _COMPLETION_MAX_TOKENS,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncate_left=body.truncation_side == "left",
        logprobs=logprobs,
        echo=body.echo,
        score_prompt=not is_chat and body.echo and logprobs is not None,
        continues_prompt=not isinstance(body, ChatBody) or body.continue_final_message,
        skip_special_tokens=body.skip_special_tokens,
        stream_options=(body.stream_options or StreamOptions()) if body.stream else None,
        cache_salt=scoped(body.cache_salt),
        constraint=constraint,
        structured_outputs=body.structured_outputs,
        listed_token_ids=len(body.logit_bias) + len(body.stop_token_ids),
    )


def read_sampling(body: GenerationBody, defaults: Sampling, vocabulary: Vocabulary) -> Sampling:
    check_token_ids(body.stop_token_ids, vocabulary, "stop_token_ids")
    given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
    if body.logit_bias:
        given["logit_bias"] = _logit_bias(body.logit_bias, vocabulary)
    sampling = replace(defaults, **given)
    if sampling.temperature < _LEAST_TEMPERATURE or sampling.top_p == 0:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    if not 0 <= sampling.top_k < len(vocabulary):
        sampling = replace(sampling, top_k=0)
    return sampling


def read_logprobs(body: ChatBody | CompletionBody, options: GatewayOptions) -> int | None:
    """The number of alternatives for each token, or None if no logprobs are wanted."""
    if isinstance(body, CompletionBody):
        param, count = "logprobs", body.logprobs
    elif body.top_logprobs and not body.logprobs:
        raise BadRequest("top_logprobs needs logprobs: true.", "top_logprobs")
    else:
        param, count = "top_logprobs", body.top_logprobs if body.logprobs else None
    if count and count > options.max_logprobs:
        raise BadRequest(f"{param} may be at most {options.max_logprobs}.", param)
    return count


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


def _check_options_apply(
    options: StructuredOutputs, requested: RequestedConstraint | None, is_chat: bool
) -> None:
    tools, shape = (requested.tools, requested.constraint.shape) if requested else (None, None)
    is_json = tools.syntax.style == "json" if tools else isinstance(shape, JsonSchema | Literals)
    is_shown = is_chat and (tools or isinstance(shape, JsonSchema))
    for name, applies, needed in (
        ("field_report", requested, "a constraint"),
        ("stop_repetition", is_json, "a JSON Schema, or tools whose calls are written in JSON"),
        ("show_schema", is_shown, "a conversation and a JSON Schema"),
    ):
        if getattr(options, name) is True and not applies:
            raise BadRequest(f"{name} needs {needed}.", f"structured_outputs.{name}")
    limit = "max_enum_options"
    if limit in options.model_fields_set and options.max_enum_options and not options.field_report:
        raise BadRequest(f"{limit} needs field_report.", f"structured_outputs.{limit}")


def _logit_bias(given: dict[str, float], vocabulary: Vocabulary) -> tuple[tuple[int, float], ...]:
    try:
        biases = {int(token): bias for token, bias in given.items()}
    except ValueError:
        raise BadRequest("The keys of logit_bias must be token ids.", "logit_bias") from None
    check_token_ids(biases, vocabulary, "logit_bias")
    return tuple(biases.items())
