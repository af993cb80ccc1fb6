"""The sections of settings, and which of them each command takes.

Each field is a flag, a variable and a keyword, and its docstring is its help text. A setting that
the gateway, the grammar cache or the worker uses as it is given is declared in that package's
options.py. The fields here are the ones that the program itself reads.
"""

import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    field_validator,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from endstop.config.base import Settings
from endstop.config.lora_modules import LoraModules
from endstop.config.media_limits import MediaLimits, read_limits
from endstop.config.task_folders import TaskFolders
from endstop.contract.constraint import DEFAULT_WHITESPACE
from endstop.contract.errors import StartupError
from endstop.contract.setting_types import Count, Seconds, Section
from endstop.gateway.option_types import FromJson, Hosts, Key, Names, none_if_unset
from endstop.gateway.options import GatewayOptions

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

LogFormat = Literal["text", "json"]
_Optional = Annotated[str | None, BeforeValidator(none_if_unset)]


def _check_collector(address: str | None) -> str | None:
    if address and not re.fullmatch(r"(https?|grpc)://[^/\s]+\S*|[^/\s]+:\d+", address):
        raise ValueError("The value must be a URL such as http://HOST:4318 or grpc://HOST:4317")
    return address


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
class GenerationOverrides(TypedDict, total=False):
    temperature: Annotated[float, Field(ge=0)]
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: Annotated[int, Field(ge=-1)]
    min_p: Annotated[float, Field(ge=0, le=1)]
    repetition_penalty: Annotated[float, Field(gt=0)]
    max_new_tokens: Count
    stop_strings: list[Annotated[str, Field(min_length=1)]]
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]


class ModelSettings(Settings, section=Section.MODEL):
    model: str = DEFAULT_MODEL
    """A name on the Hugging Face hub, a folder, a GGUF file, or a GGUF tag such as REPO:Q4_K_M."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub."""
    tokenizer: str | None = None
    """A hub name, folder or GGUF file to take the tokenizer from, in place of the model's."""
    tokenizer_mode: Literal["auto", "hf", "slow", "mistral"] = "auto"
    """`mistral` makes prompts with mistral-common. `auto` does if only Mistral's files exist."""
    download_dir: str | None = None
    """The folder that files from the hub are kept in, in place of the hub's own cache."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the tokenizer. A model's own code is never run."""


class WorkerSettings(Settings, section=Section.ENGINE):
    limit_mm_per_prompt: MediaLimits = None
    """The most images in one request, such as {"image": 4}. 0 is --language-model-only."""

    @model_validator(mode="before")
    @classmethod
    def _skip_unused_tower(cls, given: dict[str, Any]) -> dict[str, Any]:
        with suppress(ValueError):  # The field reports its own mistakes.
            if read_limits(given.get("limit_mm_per_prompt")).get("image") == 0:
                return given | {"language_model_only": True}
        return given

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", GatewayOptions.max_images)


class PromptSettings(Settings, section=Section.PROMPTS):
    served_model_name: Names = ()
    """The names that requests may give as `model`, in place of MODEL."""
    generation_config: str = "auto"
    """The source of default sampling: `auto` (the model), `vllm` (neutral values) or a folder."""
    override_generation_config: Annotated[GenerationOverrides | None, FromJson] = None
    """JSON with values that replace the generation config's."""


class TemplateSettings(Settings, section=Section.TEMPLATE):
    chat_template: str | None = None
    """A Jinja file, or the template itself, in place of the tokenizer's."""


class LoraSettings(Settings, section="LoRA"):
    enable_lora: bool = False
    """Serve the adapters of --lora-modules."""
    lora_modules: LoraModules = ()
    """PEFT adapters. PATH is a folder or a hub name, and a request gives NAME as its `model`."""


class TaskSettings(Settings, section="Tasks"):
    task: TaskFolders = ()
    """Tasks from `endstop fit`. A request gives NAME as its `model`. MODEL defaults to theirs."""


class RequestSettings(Settings, section=Section.REQUESTS):
    pass


class ConstraintSettings(Settings, section=Section.CONSTRAINTS):
    whitespace_pattern: str | None = None
    """A regex for each gap between JSON tokens."""
    disable_any_whitespace: bool = False
    """Write JSON on one line, with ", " and ": "."""

    @model_validator(mode="after")
    def _check_whitespace(self) -> Self:
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise StartupError("Give --whitespace-pattern or --disable-any-whitespace, not both.")
        return self

    @property
    def whitespace(self) -> str | None:
        if self.disable_any_whitespace:
            return None
        return DEFAULT_WHITESPACE if self.whitespace_pattern is None else self.whitespace_pattern


class GrammarLimitSettings(Settings, section=Section.GRAMMAR_LIMITS):
    pass


class CacheSettings(Settings, section=Section.GRAMMAR_CACHE):
    pass


class StoreSettings(Settings, section=Section.STORE):
    pass


class ListenerSettings(Settings, section=Section.SERVER):
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 takes any free port."""
    ssl_certfile: _Optional = None
    """Serve HTTPS, with this PEM file's certificate chain."""
    ssl_keyfile: _Optional = None
    """The certificate's private key, if that is in another file."""
    shutdown_timeout: Annotated[int, Field(ge=0)] = 25
    """Seconds that running requests get to finish after Ctrl-C or SIGTERM."""
    log_format: LogFormat = "text"
    """`json` writes each line of the log as a JSON object."""
    metrics_prefix: Annotated[str, Field(pattern=r"^([a-zA-Z_:][a-zA-Z0-9_:]*)?$")] = "endstop_"
    """The prefix of every metric's name."""
    otlp_traces_endpoint: Annotated[_Optional, AfterValidator(_check_collector)] = Field(
        None, repr=False
    )
    """The URL of an OpenTelemetry collector to send traces to."""

    @field_validator("port", mode="before")
    @classmethod
    def _skip_service_link(cls, value: Any) -> Any:
        # Kubernetes sets ENDSTOP_PORT=tcp://... in every pod beside a service named endstop.
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value

    @model_validator(mode="after")
    def _check_tls_and_keys(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        if self.gateway.max_requests_per_key and not self.api_keys:
            raise StartupError("--max-requests-per-key needs --api-key or --named-api-key.")
        return self

    @property
    def api_keys(self) -> set[str]:
        named = (pair.partition("=")[2] for pair in self.gateway.named_api_key)
        return {*self.gateway.api_key, *named}


class RaySettings(Settings):
    """The fields that a server's section on Ray and a job's section share."""

    ray: bool = False
    """Run on a Ray that is started for this machine alone."""
    ray_address: str | None = None
    """Join this Ray cluster instead: HOST:PORT, or `auto`."""

    @property
    def on_ray(self) -> bool:
        return self.ray or bool(self.ray_address)


class ClusterSettings(RaySettings, section="Ray Serve"):
    replicas: Count = 1
    """The number of workers, or the minimum with --max-replicas. Each gets a GPU or some cores."""
    max_replicas: Count | None = None
    """Add workers under load, up to this many."""
    target_ongoing_requests: Count | None = None
    """The requests per worker that autoscaling aims at. The default is half of --max-num-seqs."""
    gateways: Count = 1
    """The number of gateways. Each has a tokenizer and no weights."""
    stream_interval: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.05
    """Seconds for which a worker buffers a stream's text. The first text is sent at once."""

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.replica_limit < self.replicas:
            raise StartupError("--max-replicas must be at least --replicas.")
        # Without Ray any value is accepted, since vLLM has a flag of this name that counts tokens.
        if self.on_ray and self.stream_interval > 10:
            raise StartupError("--stream-interval is in seconds, and must be at most 10.")
        return self

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas


class UpstreamSettings(Settings, section="Upstreams"):
    upstream: Names = Field((), repr=False)
    """The URL of a vLLM, SGLang, llama.cpp or Endstop server. May be repeated."""
    upstream_api_key: Key | None = Field(None, repr=False)
    """The bearer key that is sent to upstreams. A caller's key is never forwarded."""
    upstream_kind: Literal["vllm", "sglang", "llamacpp", "endstop"] | None = None
    """vllm, sglang, llamacpp or endstop. Give it if `owned_by` in /v1/models doesn't say which."""
    upstream_timeout: Seconds = 120
    """Seconds allowed for an upstream's first token, and for each token after it."""
    allowed_media_domains: Hosts = ()
    """The hosts whose images, audio, video and files a request may have an upstream fetch, or *."""
    tokenizer: str = "auto"
    """The model's hub name, folder or GGUF file, or `none`. `auto` asks the upstreams."""

    @field_validator("upstream")
    @classmethod
    def _check_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if not urls:
            raise StartupError("The sidecar needs a server. Give --upstream http://HOST:PORT")
        return tuple(dict.fromkeys(str(HttpUrl(url)) for url in urls))


class PipelineSettings(RequestSettings, ConstraintSettings, GrammarLimitSettings, CacheSettings):
    """The sections of every command that answers requests."""


class InferenceSettings(
    ModelSettings, WorkerSettings, PromptSettings, TemplateSettings, LoraSettings, PipelineSettings
):
    """The sections of every command that loads a model."""


class CheckSettings(ModelSettings, ConstraintSettings, GrammarLimitSettings):
    """The settings of `endstop check`."""


class SidecarSettings(
    UpstreamSettings, TemplateSettings, ListenerSettings, PipelineSettings, StoreSettings
):
    """The settings of `endstop sidecar`."""

    refused: ClassVar[dict[str, str]] = {
        "task": "the sidecar can't serve a task, so run `endstop serve --task NAME=FOLDER`"
    }


class ServeSettings(
    ListenerSettings, InferenceSettings, TaskSettings, StoreSettings, ClusterSettings
):
    """The settings of `endstop serve`."""

    @model_validator(mode="after")
    def _check_names_and_store(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")
        for module in self.lora_modules:
            if module.name in self.model_names:
                raise StartupError(f"--lora-modules: {module.name} is a name of the base model.")
        for task in self.task:
            if task.name in self.model_names:
                raise StartupError(f"--task: {task.name} is a name of the base model.")
            if any(module.name == task.name for module in self.lora_modules):
                raise StartupError(f"--task: {task.name} is also a name in --lora-modules.")
        if self.on_ray and self.gateway.store_responses and not self.gateway.redis:
            raise StartupError("On Ray, --store-responses needs --redis, which gateways share.")
        return self

    @property
    def model_is_from_tasks(self) -> bool:
        """Whether no model was given, so that the tasks' base model takes the default's place."""
        return bool(self.task) and "model" not in self.model_fields_set

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    def without_effect(self) -> list[str]:
        idle = {
            "enable_lora": self.enable_lora and not self.lora_modules,
            "stream_interval": not self.on_ray,
            "target_ongoing_requests": not self.on_ray,
        }
        return [name for name in idle if idle[name] and name in self.model_fields_set]
