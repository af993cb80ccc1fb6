"""`LLM` and `AsyncLLM`, which differ only in how they wait for `run_call`.

A model closes when nothing refers to it, as when a notebook's cell is run again. A notebook keeps
the last traceback, so each method deletes `self` from its frame before an exception leaves it.
"""

# A string is an iterable too, so the overloads overlap. The first that fits is the right one.
# mypy: disable-error-code="overload-overlap"

import weakref
from collections.abc import AsyncIterable, Iterable, Mapping
from os import PathLike
from typing import Any, Literal, Self, TypeVar, overload

from PIL.Image import Image

from endstop.contract.errors import EndstopError
from endstop.llm.callers import AsyncCaller, BlockingCaller, block, in_thread
from endstop.llm.calls import run_call, until_loaded
from endstop.llm.extraction import WithReport
from endstop.llm.replies import ChatMethod, CompleteMethod
from endstop.llm.runtime import Runtime
from endstop.llm.task_extraction import extract_method

T = TypeVar("T")

Result = dict[str, Any]
Conversation = str | Iterable[Mapping[str, Any]]
TextOrImage = str | PathLike[str] | Image
TextOrTokens = str | Iterable[int]
Items = Iterable[T] | AsyncIterable[T]
Yes = Literal[True]
No = Literal[False]


class LLM:
    """A loaded model. Close it, or use it in a `with` block. Threads may share it.

    `settings` are the flags of `endstop serve`, with underscores. A request's `model` field picks
    a LoRA adapter.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        self._runtime = Runtime(model, settings)
        weakref.finalize(self, self._runtime.stop)
        self._runtime.load()

    @overload
    def chat(
        self, messages: Conversation, *, return_exceptions: No = ..., **fields: Any
    ) -> Result: ...
    @overload
    def chat(
        self, messages: Iterable[Conversation], *, return_exceptions: No = ..., **fields: Any
    ) -> list[Result]: ...
    @overload
    def chat(
        self, messages: Conversation, *, return_exceptions: bool, **fields: Any
    ) -> Result | EndstopError: ...
    @overload
    def chat(
        self, messages: Iterable[object], *, return_exceptions: bool, **fields: Any
    ) -> list[Result | EndstopError]: ...
    def chat(self, messages: Any, *, return_exceptions: bool = False, **fields: Any) -> Any:
        """Reply to a string or a conversation, or to each of many, as /v1/chat/completions does."""
        try:
            method = ChatMethod(fields)
            return block(
                run_call(self._runtime, BlockingCaller(), method, messages, return_exceptions)
            )
        finally:
            del self

    @overload
    def complete(
        self, prompt: TextOrTokens, *, return_exceptions: No = ..., **fields: Any
    ) -> Result: ...
    @overload
    def complete(
        self, prompt: Iterable[TextOrTokens], *, return_exceptions: No = ..., **fields: Any
    ) -> list[Result]: ...
    @overload
    def complete(
        self, prompt: TextOrTokens, *, return_exceptions: bool, **fields: Any
    ) -> Result | EndstopError: ...
    @overload
    def complete(
        self, prompt: Iterable[object], *, return_exceptions: bool, **fields: Any
    ) -> list[Result | EndstopError]: ...
    def complete(self, prompt: Any, *, return_exceptions: bool = False, **fields: Any) -> Any:
        """Continue text or token ids, or each of many, as /v1/completions does."""
        try:
            method = CompleteMethod(fields)
            return block(
                run_call(self._runtime, BlockingCaller(), method, prompt, return_exceptions)
            )
        finally:
            del self

    @overload
    def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> T: ...
    @overload
    def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> WithReport[T]: ...
    @overload
    def extract(
        self,
        texts: Iterable[object],
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> list[T]: ...
    @overload
    def extract(
        self,
        texts: Iterable[object],
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> list[WithReport[T]]: ...
    @overload
    def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: bool,
        **fields: Any,
    ) -> T | EndstopError: ...
    @overload
    def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: bool,
        **fields: Any,
    ) -> WithReport[T] | EndstopError: ...
    @overload
    def extract(
        self,
        texts: Iterable[object],
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: bool,
        **fields: Any,
    ) -> list[T | EndstopError]: ...
    @overload
    def extract(
        self,
        texts: Iterable[object],
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: bool,
        **fields: Any,
    ) -> list[WithReport[T] | EndstopError]: ...
    @overload
    def extract(self, texts: object, schema: object, **fields: Any) -> Any: ...
    @overload
    def extract(self, texts: object, *, task: str | PathLike[str], **fields: Any) -> Any: ...
    def extract(
        self,
        texts: Any,
        schema: Any = None,
        *,
        task: str | PathLike[str] | None = None,
        prompt: str | None = None,
        system: str | None = None,
        report: bool = False,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        """Return an instance of the class `schema` for a text, or a list of them for many texts.

        In place of a text, a `Path` gives a document, a scan or a photo, and a PIL image itself.

        `prompt` is an instruction that follows the text, or a template with `{text}` in it. With
        `report=True`, each result is a `WithReport`. `fields` are those of a chat request.

        `task` is a folder from `endstop fit`, which gives the schema and the prompt. Each result is
        then the task's document, which `schema` only parses if it is given.
        """
        try:
            caller, arguments = BlockingCaller(), (schema, task, prompt, system, report, fields)
            method = block(extract_method(self._runtime, caller, *arguments))
            return block(run_call(self._runtime, caller, method, texts, return_exceptions))
        finally:
            del self

    def close(self) -> None:
        """Stop the engine and free its memory. Requests that other threads are running fail."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLLM:
    """An `LLM` whose methods are awaited. Any number of event loops may share it.

    The model loads in the background. `async with`, or else the first call, waits for it.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        self._runtime = Runtime(model, settings)
        weakref.finalize(self, self._runtime.stop)
        in_thread(self._runtime.load)

    @overload
    async def chat(
        self, messages: Conversation, *, return_exceptions: No = ..., **fields: Any
    ) -> Result: ...
    @overload
    async def chat(
        self, messages: Items[Conversation], *, return_exceptions: No = ..., **fields: Any
    ) -> list[Result]: ...
    @overload
    async def chat(
        self, messages: Conversation, *, return_exceptions: bool, **fields: Any
    ) -> Result | EndstopError: ...
    @overload
    async def chat(
        self, messages: Items[object], *, return_exceptions: bool, **fields: Any
    ) -> list[Result | EndstopError]: ...
    async def chat(self, messages: Any, *, return_exceptions: bool = False, **fields: Any) -> Any:
        """See `LLM.chat`."""
        try:
            method = ChatMethod(fields)
            return await run_call(self._runtime, AsyncCaller(), method, messages, return_exceptions)
        finally:
            del self

    @overload
    async def complete(
        self, prompt: TextOrTokens, *, return_exceptions: No = ..., **fields: Any
    ) -> Result: ...
    @overload
    async def complete(
        self, prompt: Items[TextOrTokens], *, return_exceptions: No = ..., **fields: Any
    ) -> list[Result]: ...
    @overload
    async def complete(
        self, prompt: TextOrTokens, *, return_exceptions: bool, **fields: Any
    ) -> Result | EndstopError: ...
    @overload
    async def complete(
        self, prompt: Items[object], *, return_exceptions: bool, **fields: Any
    ) -> list[Result | EndstopError]: ...
    async def complete(self, prompt: Any, *, return_exceptions: bool = False, **fields: Any) -> Any:
        """See `LLM.complete`."""
        try:
            method = CompleteMethod(fields)
            return await run_call(self._runtime, AsyncCaller(), method, prompt, return_exceptions)
        finally:
            del self

    @overload
    async def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> T: ...
    @overload
    async def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> WithReport[T]: ...
    @overload
    async def extract(
        self,
        texts: Items[object],
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> list[T]: ...
    @overload
    async def extract(
        self,
        texts: Items[object],
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: No = ...,
        **fields: Any,
    ) -> list[WithReport[T]]: ...
    @overload
    async def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: bool,
        **fields: Any,
    ) -> T | EndstopError: ...
    @overload
    async def extract(
        self,
        texts: TextOrImage,
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: bool,
        **fields: Any,
    ) -> WithReport[T] | EndstopError: ...
    @overload
    async def extract(
        self,
        texts: Items[object],
        schema: type[T],
        *,
        report: No = ...,
        return_exceptions: bool,
        **fields: Any,
    ) -> list[T | EndstopError]: ...
    @overload
    async def extract(
        self,
        texts: Items[object],
        schema: type[T],
        *,
        report: Yes,
        return_exceptions: bool,
        **fields: Any,
    ) -> list[WithReport[T] | EndstopError]: ...
    @overload
    async def extract(self, texts: object, schema: object, **fields: Any) -> Any: ...
    @overload
    async def extract(self, texts: object, *, task: str | PathLike[str], **fields: Any) -> Any: ...
    async def extract(
        self,
        texts: Any,
        schema: Any = None,
        *,
        task: str | PathLike[str] | None = None,
        prompt: str | None = None,
        system: str | None = None,
        report: bool = False,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        """See `LLM.extract`."""
        try:
            caller, arguments = AsyncCaller(), (schema, task, prompt, system, report, fields)
            method = await extract_method(self._runtime, caller, *arguments)
            return await run_call(self._runtime, caller, method, texts, return_exceptions)
        finally:
            del self

    async def close(self) -> None:
        """See `LLM.close`."""
        self._runtime.stop()
        await AsyncCaller().compute(self._runtime.close)

    async def __aenter__(self) -> Self:
        try:
            await until_loaded(self._runtime, AsyncCaller())
        except BaseException:
            self._runtime.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
