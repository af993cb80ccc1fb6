"""The request bodies: every field that is honoured, with its type and fixed range."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, cast, get_args

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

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
    """The JSON Schema that the reply must satisfy."""


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    """`json_schema` for a schema, `json_object` for any object, or `text` for no constraint."""
    value: JsonDocument | None = None
    """TGI's schema or regex."""
    json_schema: NamedSchema | None = None
    """Holds the schema, if the type is `json_schema`."""
    schema_: JsonDocument | None = Field(default=None, alias="schema")
    """llama.cpp's spelling."""
    format: dict[str, Any] | None = None
    """A structural tag's format."""
    structures: list[Any] | None = None
    """For a legacy tag."""
    triggers: Texts | None = None
    """For a legacy tag."""


class StructuredOutputs(Body):
    """One constraint and its options, or options alone beside another spelling."""

    model_config = ConfigDict(extra="forbid")

    json_: JsonDocument | None = Field(default=None, alias="json")
    """A JSON Schema that the reply must satisfy, as an object or a string."""
    regex: str | None = None
    """A regular expression that the whole reply must match."""
    choice: LiteralOptions | None = None
    """The reply is exactly one of these texts."""
    grammar: str | None = None
    """A grammar for the reply, in GBNF or Lark."""
    json_object: bool = False
    """The reply is any JSON object."""
    structural_tag: JsonDocument | None = None
    """A format that mixes free text with tagged, constrained parts."""
    whitespace_pattern: str | None = None
    """A regex for each gap between JSON tokens."""
    disable_any_whitespace: bool | None = None
    """Writes JSON on one line."""
    disable_additional_properties: bool | None = None
    """Allows only the keys that the schema names."""
    strict_property_order: bool | None = None
    """Keeps optional keys in the schema's order too."""
    backend: str | None = None
    """auto, xgrammar, llguidance or outlines."""
    on_length: OnLength | None = None
    """Whether a reply that outruns its budget is cut off, or closed so that it stays valid."""
    source: str | None = Field(default=None, max_length=MAX_SOURCE)
    """What `x-quote` quotes. Default: the user and tool messages, or the prompt."""
    field_report: bool = False
    """Adds `fields` to each choice, with each value's confidence and each quote's span."""
    max_enum_options: int = Field(default=256, ge=0, le=256)
    """An enum of at most this many members has each one's probability in `fields`."""
    show_schema: bool | Literal["auto"] = "auto"
    """`auto` adds notes on the fields to a chat. true adds the whole schema."""
    stop_repetition: bool = False
    """End a string or list that loops."""


class ModelBody(Body):
    model: str | None = None
    """A name from /v1/models. If it is left out, the base model is used."""


class ConstraintBody(ModelBody):
    """A constraint in any spelling."""

    response_format: ResponseFormat | None = None
    """A constraint on the reply in OpenAI's spelling, such as a JSON Schema."""
    structured_outputs: StructuredOutputs = StructuredOutputs()
    """A JSON Schema, regex, list of choices or grammar for the reply, and its options."""
    guided_json: JsonDocument | None = None
    """Older vLLM's spelling of `structured_outputs.json`."""
    guided_regex: str | None = None
    """Older vLLM's spelling of `structured_outputs.regex`."""
    guided_choice: LiteralOptions | None = None
    """Older vLLM's spelling of `structured_outputs.choice`."""
    guided_grammar: str | None = None
    """Older vLLM's spelling of `structured_outputs.grammar`."""
    guided_whitespace_pattern: str | None = None
    """Older vLLM's spelling of `structured_outputs.whitespace_pattern`."""
    guided_decoding_backend: str | None = None
    """Older vLLM's spelling of `structured_outputs.backend`."""
    structural_tag: JsonDocument | None = None
    """Older vLLM's spelling of `structured_outputs.structural_tag`."""
    json_schema: JsonDocument | None = None
    """SGLang's and llama.cpp's spelling of `structured_outputs.json`."""
    regex: str | None = None
    """SGLang's spelling of `structured_outputs.regex`."""
    ebnf: str | None = None
    """SGLang's spelling of `structured_outputs.grammar`."""
    grammar: str | None = None
    """llama.cpp's spelling of `structured_outputs.grammar`."""
    format: JsonDocument | None = None
    """Ollama's "json" or schema."""


class StreamOptions(Body):
    include_usage: bool = False
    """Adds a last chunk with `usage`."""
    continuous_usage_stats: bool = False
    """Puts running counts in every chunk."""


class GenerationBody(ConstraintBody):
    main_fields: ClassVar[tuple[str, ...]] = (
        *("model", "structured_outputs", "response_format"),
        *("max_tokens", "temperature", "stream", "stop"),
    )

    n_predict: Annotated[Integer, Field(ge=-2)] | None = None
    """llama.cpp's `max_tokens`. Below 0, there is no limit."""
    repeat_penalty: RepetitionPenalty | None = None
    """llama.cpp's `repetition_penalty`."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """From 0, which always takes the likeliest token, to 2. The default is the model's own."""
    top_p: Fraction | None = None
    """Samples from the likeliest tokens that together have this probability."""
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    """Samples from this many of the likeliest tokens. 0 and -1 keep every token."""
    min_p: Fraction | None = None
    """Drops tokens whose probability is under this fraction of the likeliest token's."""
    presence_penalty: Penalty | None = None
    """From -2 to 2. Lowers the logit of each token that the reply already has."""
    frequency_penalty: Penalty | None = None
    """From -2 to 2. Lowers a token's logit for each time that the reply has it."""
    repetition_penalty: RepetitionPenalty | None = None
    """Above 1, makes the tokens of the prompt and the reply less likely to come again."""
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, fail_fast=True
    )
    """Maps a token id to a number from -100 to 100, which is added to its logit."""
    seed: Integer | None = None
    """Fixes the random numbers, so that a reply can be repeated."""
    n: Positive = 1
    """The number of choices for each prompt, which is also the width of a beam search."""
    use_beam_search: bool = False
    """Searches for the likeliest replies instead of sampling."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    """In a beam search, a higher value favours longer replies."""
    max_tokens: Count | None = None
    """The most tokens that each choice may have. A reply that needs more is cut off."""
    max_completion_tokens: Count | None = None
    """OpenAI's newer name for `max_tokens`, which wins if both are given."""
    min_tokens: Count = 0
    """No stop counts before the reply has this many tokens."""
    stop: StopStrings = []
    """A text, or a list of texts, at which the reply ends."""
    stop_token_ids: TokenIds = []
    """Tokens that end the reply."""
    include_stop_str_in_output: bool = False
    """Keeps the stop string or stop token in the text."""
    ignore_eos: bool = False
    """Goes on past the model's end tokens."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text."""
    echo: bool = False
    """Starts the reply with the prompt, or in a chat with the final assistant message."""
    stream: bool = False
    """Sends the reply as server-sent events, while it is written."""
    stream_options: StreamOptions | None = None
    """Whether a stream reports token counts."""
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    """Keeps only this many of the prompt's tokens. -1 keeps as many as fit."""
    truncation_side: Literal["left", "right"] = "left"
    """The end from which `truncate_prompt_tokens` drops tokens."""
    cache_salt: str = Field(default="", max_length=1024)
    """Requests share cached prompts only if they have the same API key and the same salt."""
    _has_ceilings: bool = PrivateAttr(default=False)

    @property
    def has_ceilings(self) -> bool:
        """Whether the budgets are only upper bounds, as they are in /v1/messages.

        `max_tokens` is then lowered to fit the context and may be 0, and a model that doesn't
        reason accepts a budget for thinking.
        """
        return self._has_ceilings

    def with_ceilings(self) -> Self:
        body = self.model_copy()
        body._has_ceilings = True
        return body

    @model_validator(mode="before")
    @classmethod
    def _take_llama_cpp_names(cls, fields: Any) -> Any:
        for theirs, ours in LLAMA_CPP_NAMES.items() if isinstance(fields, dict) else ():
            value = fields.get(theirs)
            if value not in (None, -1, -2) and all(fields.get(name) is None for name in ours):
                fields = fields | {ours[-1]: value}
        return fields


class TemplateBody(ModelBody):
    add_generation_prompt: bool | None = None
    """Starts the assistant's turn. The default is true, unless the final message is continued."""
    continue_final_message: bool = False
    """Leaves the last message open, for the model to carry on."""
    add_special_tokens: bool | None = None
    """Adds the tokenizer's BOS. The default is false for messages, and true for text."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: Effort | None = None
    """How long a reasoning model thinks before it answers."""


class ReplyBody(GenerationBody, TemplateBody):
    """What a chat request shares with one to /v1/responses."""

    thinking_token_budget: Annotated[Integer, Field(ge=-1)] = -1
    """The most tokens that the model may reason for. -1 sets no budget."""


class ChatBody(ReplyBody, ToolsBody):
    main_fields = (*ReplyBody.main_fields, "tools", "tool_choice")

    messages: Messages
    """The conversation so far, oldest first. Each message has a `role` and `content`."""
    logprobs: bool = False
    """Returns the log probability of each token of the reply."""
    top_logprobs: Count = 0
    """With `logprobs`, the number of alternatives to return for each token."""


class CompletionBody(GenerationBody):
    prompt: Prompts
    """The text or token ids to continue, or a list of several prompts."""
    logprobs: Count | None = None
    """Returns each token's log probability, with this many alternatives."""
    add_special_tokens: bool = True
    """Adds the tokenizer's BOS to a text."""

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        """`prompt` as a list, whether it holds one prompt or several."""
        prompt = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return cast(Sequence[str | list[int]], [prompt] if is_one else prompt)


class GrammarBody(ConstraintBody, ToolsBody):
    """A constraint in any spelling, tools included."""

    main_fields = ("structured_outputs", "response_format", "tools", "examples")

    examples: Annotated[Texts, Field(max_length=MAX_EXAMPLES)] | None = None
    """Texts to try: the reply says whether a model could write each."""


class TokenizeBody(TemplateBody, ToolsBody):
    """Either `prompt` or `messages`."""

    main_fields = ("prompt", "messages", "model", "return_token_strs")

    prompt: str | None = None
    """The text to tokenise. Give either this or `messages`."""
    messages: Messages | None = None
    """A conversation to tokenise, as the chat template writes it."""
    return_token_strs: bool = False
    """Returns each token's text too."""


class DetokenizeBody(ModelBody):
    tokens: TokenIds
    """The token ids to turn into text."""


ConversationBody = ChatBody | TokenizeBody


def uses_tools(body: ConversationBody) -> bool:
    """Whether the prompt will show a tool, a past call or a call's result."""
    past = (each.tool_calls or each.role == "tool" for each in body.messages or ())
    return bool(body.shown_tools) or any(past)
