"""The request bodies: every field that is honoured, with its type and fixed range."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import ConfigDict, Field, model_validator

from endstop.gateway.options import OnLength
from endstop.gateway.protocol.field_types import (
    Body,
    Count,
    Fraction,
    Integer,
    JsonDocument,
    LiteralOptions,
    Penalty,
    Positive,
    RepetitionPenalty,
    Texts,
    TokenIds,
    must_be,
)
from endstop.gateway.protocol.messages import Messages
from endstop.gateway.protocol.tool_bodies import ToolsBody

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
# Validation holds the GIL. These limits keep a body of many tiny items from stalling streams.
MAX_PROMPTS = 65_536
MAX_EXAMPLES = 256
MAX_SOURCE = 1_000_000
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
LLAMA_CPP_NAMES = {
    "n_predict": ("max_completion_tokens", "max_tokens"),
    "repeat_penalty": ("repetition_penalty",),
}
"""Maps llama.cpp's name for a field to our own names, which take precedence."""


StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[
    StopString | Annotated[list[StopString], Field(max_length=MAX_STOPS, fail_fast=True)],
    must_be(f"a string or up to {MAX_STOPS}, none empty or over {MAX_STOP_LENGTH} characters"),
]
_FEW_PROMPTS = Field(max_length=MAX_PROMPTS, fail_fast=True)
Prompts = Annotated[
    str | TokenIds | Annotated[Texts, _FEW_PROMPTS] | Annotated[list[TokenIds], _FEW_PROMPTS],
    must_be(f"text, token ids, or a list of up to {MAX_PROMPTS} of either"),
]


class NamedSchema(Body):
    schema_: JsonDocument = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    value: JsonDocument | None = Field(default=None, description="TGI's schema or regex.")
    json_schema: NamedSchema | None = None
    schema_: JsonDocument | None = Field(
        default=None, alias="schema", description="llama.cpp's spelling."
    )
    format: dict[str, Any] | None = Field(default=None, description="A structural tag's format.")
    structures: list[Any] | None = Field(default=None, description="For a legacy tag.")
    triggers: Texts | None = Field(default=None, description="For a legacy tag.")


class StructuredOutputs(Body):
    """One constraint and its options, or options alone beside another spelling."""

    model_config = ConfigDict(extra="forbid")

    json_: JsonDocument | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: LiteralOptions | None = None
    grammar: str | None = Field(default=None, description="GBNF or Lark.")
    json_object: bool = False
    structural_tag: JsonDocument | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    strict_property_order: bool | None = None
    backend: str | None = Field(default=None, description="auto, xgrammar, llguidance or outlines.")
    on_length: OnLength | None = None
    source: str | None = Field(
        default=None,
        max_length=MAX_SOURCE,
        description="What `x-quote` quotes. Default: the user and tool messages, or the prompt.",
    )
    field_report: bool = Field(default=False, description="Add `fields` to each choice.")
    show_schema: bool | Literal["auto"] = Field(
        default="auto",
        description="`auto` adds notes on the fields to a chat. true adds the whole schema.",
    )
    stop_repetition: bool = Field(default=False, description="End a string or list that loops.")


class ModelBody(Body):
    model: str | None = None


class ConstraintBody(ModelBody):
    """A constraint in any spelling."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonDocument | None = None
    guided_regex: str | None = None
    guided_choice: LiteralOptions | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None
    structural_tag: JsonDocument | None = None
    json_schema: JsonDocument | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    format: JsonDocument | None = Field(default=None, description='Ollama\'s "json" or schema.')


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ConstraintBody):
    n_predict: Annotated[Integer, Field(ge=-2)] | None = Field(
        default=None, description="llama.cpp's `max_tokens`. Below 0, there is no limit."
    )
    repeat_penalty: RepetitionPenalty | None = Field(
        default=None, description="llama.cpp's `repetition_penalty`."
    )
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, fail_fast=True
    )
    seed: Integer | None = None
    n: Positive = 1
    use_beam_search: bool = False
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: StopStrings = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str = Field(default="", max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _take_llama_cpp_names(cls, fields: Any) -> Any:
        for theirs, ours in LLAMA_CPP_NAMES.items() if isinstance(fields, dict) else ():
            value = fields.get(theirs)
            if value not in (None, -1, -2) and all(fields.get(name) is None for name in ours):
                fields = fields | {ours[-1]: value}
        return fields


class TemplateBody(ModelBody):
    add_generation_prompt: bool | None = Field(
        default=None, description="The default is the opposite of `continue_final_message`."
    )
    continue_final_message: bool = False
    add_special_tokens: bool | None = Field(
        default=None, description="Off for messages, on for text."
    )
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None


class ReplyBody(GenerationBody, TemplateBody):
    """What a chat request shares with one to /v1/responses."""

    thinking_token_budget: Annotated[Integer, Field(ge=-1)] = -1


class ChatBody(ReplyBody, ToolsBody):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Count = 0


class CompletionBody(GenerationBody):
    prompt: Prompts
    logprobs: Count | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        """`prompt` as a list, whether it holds one prompt or several."""
        prompt = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return cast(Sequence[str | list[int]], [prompt] if is_one else prompt)


class GrammarBody(ConstraintBody, ToolsBody):
    """A constraint in any spelling, tools included."""

    examples: Annotated[Texts, Field(max_length=MAX_EXAMPLES)] | None = Field(
        default=None, description="Texts to try: the reply says whether a model could write each."
    )


class TokenizeBody(TemplateBody, ToolsBody):
    """Either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: TokenIds


ConversationBody = ChatBody | TokenizeBody


def uses_tools(body: ConversationBody) -> bool:
    """Whether the prompt will show a tool, a past call or a call's result."""
    past = (each.tool_calls or each.role == "tool" for each in body.messages or ())
    return bool(body.shown_tools) or any(past)
