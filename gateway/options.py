"""What a gateway serves, its defaults and its limits. Each field with a `Section` is a setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from endstop.contract.constraint import DEFAULT_WHITESPACE, Backend
from endstop.contract.request import Sampling
from endstop.contract.setting_types import Count, InRange, Seconds, Section, synonyms
from endstop.gateway.option_types import FromJson, Hosts, Key, Keys, NamedKeys, Origins, RootPath

OnLength = Literal["close", "truncate", "close_as_stop"]
ToolCallFamily = Literal[
    "hermes", "llama3_json", "mistral", "qwen3_coder", "openai", "glm45", "glm47", "gemma4",
    "deepseek_v3", "deepseek_v31", "phi4_mini_json", "granite", "nemotron_json",
]  # fmt: skip
"""A family of models that share a syntax for tool calls."""
ReasoningStyle = Literal["think", "mistral", "openai_gptoss", "gemma4", "granite"]
"""How a model marks its reasoning."""

# These map vLLM's names to ours.
_THINK_PARSERS = ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "olmo3", "nemotron_v3")
_REASONING_PARSERS = synonyms(dict.fromkeys(_THINK_PARSERS, "think"))
_TOOL_PARSERS = synonyms({"qwen25": "hermes", "granite4": "hermes", "qwen3_xml": "qwen3_coder"})
_BACKENDS = synonyms({"guidance": "llguidance", "lm-format-enforcer": "auto"})


@dataclass(frozen=True)
class GatewayOptions:
    model_names: tuple[str, ...]
    """The names that a request may give as `model`. Replies default to the first."""
    max_model_len: int
    adapters: Mapping[str, str | None] = field(default_factory=dict)
    """Each LoRA adapter's name, with the `parent` to list if that isn't the first model name."""
    default_chat_template_kwargs: Annotated[dict[str, Any] | None, FromJson, Section.TEMPLATE] = (
        None
    )
    """Defaults for the template's variables, which a request's `chat_template_kwargs` overrides."""
    enable_auto_tool_choice: Annotated[bool, Section.REQUESTS] = True
    """Let the model choose between text and a call. Without it, `tool_choice: auto` is a 400."""
    tool_call_parser: Annotated[
        Literal["auto", ToolCallFamily], _TOOL_PARSERS, Section.REQUESTS
    ] = "auto"
    """The syntax of tool calls. `auto` reads it from the chat template."""
    reasoning_parser: Annotated[
        Literal["auto", "none", ReasoningStyle], _REASONING_PARSERS, Section.TEMPLATE
    ] = "auto"
    """How reasoning is marked. `auto` reads it from the chat template."""

    sampling: Sampling = field(default_factory=Sampling)
    """The default sampling parameters, from the model's generation config."""
    stop_strings: tuple[str, ...] = ()
    """The generation config's stop strings, which apply to a request that has no `stop`."""
    seed: Annotated[int | None, Section.PROMPTS] = None
    """Seeds the requests that have no `seed`. Each gets a different one, in a repeatable order."""
    default_max_tokens: Annotated[Count | None, Section.REQUESTS] = None
    """The most tokens in a reply to a request that has no `max_tokens`."""

    whitespace: str | None = DEFAULT_WHITESPACE
    """A regex for each gap between JSON tokens. None is `disable_any_whitespace`."""
    disable_additional_properties: Annotated[bool, Section.CONSTRAINTS] = True
    """An object that lists `properties` and says nothing of others gets only those it names."""
    strict_property_order: Annotated[bool, Section.CONSTRAINTS] = False
    """Keep optional keys in the schema's order too, so that a skipped one can't come later."""
    backend: Annotated[Literal["auto", Backend], _BACKENDS, Section.CONSTRAINTS] = "auto"
    """The library that enforces constraints."""
    on_length: Annotated[OnLength, Section.REQUESTS] = "truncate"
    """What happens by default to JSON that doesn't fit in `max_tokens`."""
    max_redraws: Annotated[int, InRange(ge=0), Section.REQUESTS] = 4
    """How often a reply that fails the final check is retried before the request gets a 422."""

    store_responses: Annotated[bool, Section.STORE] = False
    """Keep the replies of /v1/responses: in --redis if that is set, and otherwise in memory."""
    stored_response_ttl: Annotated[Seconds, Section.STORE] = 86_400
    """Seconds for which a response is kept."""
    stored_response_bytes: Annotated[Count, Section.STORE] = 256 * 1024 * 1024
    """The total size of stored responses and their inputs. API keys get equal shares of it."""
    redis: str | None = field(default=None, repr=False)
    """The Redis that stores responses, or None. `CacheOptions.redis` declares the setting."""

    host: Annotated[str, Section.SERVER] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every interface."""
    api_key: Annotated[Keys, Section.SERVER] = field(default=(), repr=False)
    """Require this bearer key, except on the probes and the pages. May be repeated."""
    named_api_key: Annotated[NamedKeys, Section.SERVER] = field(default=(), repr=False)
    """A bearer key whose name is shown in the log and in the metrics. May be repeated."""
    metrics_api_key: Annotated[Key | None, Section.SERVER] = field(default=None, repr=False)
    """The bearer key to which /metrics gives every key's usage and each upstream's address."""
    max_requests_per_key: Annotated[Count | None, Section.SERVER] = None
    """The most requests that one key may have in flight. Any more get a 429."""
    root_path: Annotated[RootPath, Section.SERVER] = ""
    """A prefix such as /llm. Every route is served both with it and without it."""
    allowed_origins: Annotated[Origins, Section.SERVER] = ()
    """The origins whose pages may call the server, or *. A JSON list works too."""
    allowed_hosts: Annotated[Hosts, Section.SERVER] = ()
    """The Host names to accept besides loopback's, or *. Off loopback, the default is *."""
    max_concurrent_requests: Annotated[Count, Section.REQUESTS] = 2048
    """The most requests in flight in one gateway. Any more get a 429 before their body is read."""
    client_timeout: Annotated[Seconds, Section.REQUESTS] = 30.0
    """Seconds allowed for a request body to arrive, and for a stalled client to resume reading."""
    max_body_bytes: Annotated[Count, Section.REQUESTS] = 8 * 1024 * 1024
    """The largest request body. For a model that reads images, the default is 4 times as much."""
    max_images: int = 999
    """The most images in one request. The setting is --limit-mm-per-prompt."""
    max_image_pixels: Annotated[int, InRange(ge=1, le=2**27), Section.PROMPTS] = 2**26
    """The most pixels in one image. A request's images together may have 8 times as many."""
    allowed_media_domains: Annotated[Hosts, Section.PROMPTS] = ()
    """The hosts that images may be fetched from, or *. With none, an image must be a data: URL."""
    max_n: Annotated[Count, Section.REQUESTS] = 64
    """The largest `n`."""
    max_choices: Annotated[Count, Section.REQUESTS] = 1024
    """The most choices in one request, which is its number of prompts times `n`."""
    max_question_tokens: Annotated[Count, Section.REQUESTS] = 65_536
    """The most tokens in all the questions and options of one request to /v1/decisions."""
    max_logprobs: Annotated[int, InRange(ge=0), Section.REQUESTS] = 20
    """The most top logprobs that a request may ask for at each token."""

    @property
    def reply_limit(self) -> int:
        """Without `max_tokens`, a reply may fill the context up to this many tokens."""
        return self.default_max_tokens or 16384
