"""What the routes send, as plain dictionaries. The OpenAPI document is made from these types."""

from typing import Any, Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict  # Pydantic can't read the standard one before 3.12.

C = TypeVar("C")

Json = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Envelope(TypedDict, Generic[C]):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: NotRequired[Usage | None]


class FieldReport(TypedDict):
    pointer: str
    confidence: float | None
    span: NotRequired[list[int]]
    message: NotRequired[int]
    overruled: NotRequired[bool]
    review: NotRequired[bool]
    options: NotRequired[dict[str, float]]
    call: NotRequired[int]


class ValueReports(TypedDict, total=False):
    closed_fields: list[str]
    fields: list[FieldReport]
    redraws: int


class Ending(ValueReports):
    finish_reason: FinishReason | None
    stop_reason: NotRequired[str | int | None]
    closed_early: NotRequired[bool]


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]
    refusal: None


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class CallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class MessageDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[CallDelta]


class ChatChoice(Ending):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Ending):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None


class TextChoice(Ending):
    index: int
    text: str
    logprobs: TextLogprobs | None


class ChatCompletion(Envelope[ChatChoice]):
    pass


class ChatCompletionChunk(Envelope[ChatChunkChoice]):
    pass


class Completion(Envelope[TextChoice]):
    pass


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: NotRequired[str]
    """The base model, if this is a LoRA adapter or a task."""
    task_fingerprint: NotRequired[str]
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class Status(TypedDict):
    status: Literal["ok"]


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetails
