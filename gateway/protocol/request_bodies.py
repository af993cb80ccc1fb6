"""The request bodies: every field that is honoured, with its type and fixed range."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import TypedDict

from endstop.gateway.options import OnLength

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
# Validation runs on the event loop. These limits keep a body of many tiny items from stalling it.
MAX_MESSAGES = 10_000
MAX_PROMPTS = 65_536
MAX_TOOLS = 512
MAX_EXAMPLES = 256
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
LLAMA_CPP_NAMES = {
    "n_predict": ("max_completion_tokens", "max_tokens"),
    "repeat_penalty": ("repetition_penalty",),
}
"""Each with our own names, which take precedence."""
# Clients spell a part's type in many ways: image, image_url, input_image, image_embeds.
_MEDIA = ("image", "audio", "video", "file")


def must_be(forms: str) -> WrapValidator:
    """Give a union one plain error in place of one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {forms}") from None

    return WrapValidator(validate)


def _integral(value: Any) -> Any:
    """Some languages write every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of text parts")
    return [
        {"type": "text", "text": part.get("refusal")}
        if isinstance(part, dict) and part.get("type") == "refusal"
        else part
        for part in content
    ]


Integer = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_integral)]
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_integral)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_integral)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
# Without fail_fast, a list of a million wrong items would build a million errors.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
LiteralOptions = Annotated[Texts, Field(min_length=1)]
JsonDocument = Annotated[dict[str, Any] | bool | str, must_be("a JSON object, or a string of one")]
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


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def without_effect(self) -> list[str]:
        """What the header `x-endstop-ignored` names, besides unknown fields."""
        return []


class NamedSchema(Body):
    schema_: JsonDocument = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    value: JsonDocument | None = Field(default=None, description="TGI's schema or regex.")
    json_schema: NamedSchema | None = None
    schema_: JsonDocument | None = Field(
        default=None, alias="schema", description="llama.cpp's spelling."
    )
    format: dict[str, Any] | None = Field(default=None, description="Of a structural tag.")
    structures: list[Any] | None = Field(
        default=None, description="Of a structural tag's older form."
    )
    triggers: Texts | None = Field(default=None, description="Of a structural tag's older form.")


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

    @property
    def unlimited(self) -> bool:
        return self.n_predict is not None and self.n_predict < 0


def _refuse_media(kind: Any) -> Any:
    if isinstance(kind, str) and any(medium in kind for medium in _MEDIA):
        raise ValueError(
            "The worker serves text only. For images, audio, video and files, "
            "run `endstop sidecar` in front of a server that reads them"
        )
    return kind


class TextPart(TypedDict):
    type: Annotated[Literal["text"], BeforeValidator(_refuse_media)]
    text: str


Parts = Annotated[list[TextPart], Field(fail_fast=True)]


# A name goes into the model's tool call unescaped, so it may hold nothing that JSON would escape.
ToolName = Annotated[
    str,
    Field(pattern=r"^[\w.:/-]+$", max_length=128),
    must_be("up to 128 letters, digits and _.:/-"),
]


class FunctionName(Body):
    name: ToolName


class Function(FunctionName):
    description: str = ""
    parameters: dict[str, Any] = {}
    _given: dict[str, Any] = PrivateAttr(default={})

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, fields: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        function = handler(fields)
        if isinstance(fields, dict):
            function._given = fields
        return function

    @property
    def as_given(self) -> dict[str, Any]:
        """For the prompt: with the caller's own fields in their order, but without nulls."""
        given = {name: value for name, value in self._given.items() if value is not None}
        if "parameters" in given:
            given["parameters"] = {k: v for k, v in self.parameters.items() if v is not None}
        return given


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedChoice], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ToolsBody(Body):
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice | AllowedToolsChoice,
        must_be('"none", "auto", "required", a named function or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    _grammars: dict[str, str] = PrivateAttr(default={})

    @property
    def grammars(self) -> dict[str, str]:
        """By a tool's name, the Lark grammar of its one argument. Only /v1/responses adds any."""
        return self._grammars

    @property
    def shown_tools(self) -> list[Tool]:
        """The tools for the prompt. With "none" there are none, since no call would be parsed."""
        return [] if self.tool_choice == "none" else self.tools


class PastFunctionCall(Body):
    name: str = Field(min_length=1, max_length=1024)
    arguments: str = ""


class PastCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, BeforeValidator(as_parts, json_schema_input_type=str | Parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[PastCall], Field(max_length=1024, fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only an assistant message can have tool_calls")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.content if part["type"] == "text")

    @property
    def shown(self) -> Any:
        """The content for the prompt: text, or the parts if a sidecar has accepted other kinds."""
        return self.text if all(part["type"] == "text" for part in self.content) else self.content


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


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
