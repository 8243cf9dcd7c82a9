"""The caller's end of a request to an Engine, for threads and for asyncio."""

import asyncio
import dataclasses
import os
import weakref
from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from packdot import _core

# Python runs signal handlers between waits.
_WAIT_MILLISECONDS = 50


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A model's call of a function. Its `arguments` are a JSON object."""

    id: str
    name: str
    arguments: str


@dataclasses.dataclass(frozen=True)
class ScoredToken:
    """A token, with the model's own log-probability of it and of the likeliest in its place."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


@dataclasses.dataclass
class Response:
    """An answer, or the next part of one.

    Attributes:
        logprobs: Of `tokens`, and then of the end token, which those leave out.
        reason: As in `Generation`, or "cancelled". None until the end.
        reused_tokens: Those of the prompt that were in the prefix cache.
        drafted_tokens, accepted_tokens: As in `Generation`. They are 0 until the end.
    """

    text: str = ""
    tokens: list[int] = dataclasses.field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    logprobs: list[ScoredToken] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[ScoredToken] = dataclasses.field(default_factory=list)
    embedding: list[float] = dataclasses.field(default_factory=list)
    reason: str | None = None
    reused_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """As the assistant's message in the next prompt."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in self.tool_calls
            ]
        return message

    def _append(self, part: "Response") -> None:
        self.text += part.text
        self.tokens += part.tokens
        self.reasoning += part.reasoning
        self.tool_calls += part.tool_calls
        self.logprobs += part.logprobs
        self.prompt_logprobs += part.prompt_logprobs
        self.embedding += part.embedding
        self.reason = part.reason
        self.reused_tokens = max(self.reused_tokens, part.reused_tokens)
        self.drafted_tokens = part.drafted_tokens
        self.accepted_tokens = part.accepted_tokens


class _Waker:
    """Wakes the tasks of one event loop, with no thread for each reply."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.mailbox = _core.Mailbox()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.mailbox.fileno(), self._wake)

    def _wake(self) -> None:
        for name in self.mailbox.take():
            if (future := self.waiting.get(name)) is not None and not future.done():
                future.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Waker]]
_wakers = weakref.WeakKeyDictionary()


def _waker_of(loop: asyncio.AbstractEventLoop) -> _Waker:
    """The loop's reader keeps it alive."""
    if loop not in _wakers or (waker := _wakers[loop]()) is None:
        waker = _Waker(loop)
        _wakers[loop] = weakref.ref(waker)
    return waker


class Reply:
    """An answer on its way, for one reader. Dropping it, or cancelling its task, cancels it.

    `for` and `async for` give its parts as they come. `result()` and `await` give the whole.
    """

    def __init__(self, core: _core.Reply, engine: _core.Engine) -> None:
        self._core = core
        self._engine = engine
        self._process = os.getpid()
        self._whole = Response()

    def cancel(self) -> None:
        """Ends the answer after the current pass. Any thread may call it."""
        self._core.cancel()

    def result(self) -> Response:
        """Waits for the end, and returns all of the answer."""
        if self._whole.reason is None:
            self._wait(until_done=True)
            self._take()
        return self._whole

    def __iter__(self) -> Iterator[Response]:
        while self._whole.reason is None:
            self._wait(until_done=False)
            yield self._take()

    async def __aiter__(self) -> AsyncIterator[Response]:
        loop = asyncio.get_running_loop()
        waker = _waker_of(loop)
        self._core.post_to(waker.mailbox, id(self))
        while self._whole.reason is None:
            if self._core.wait(False, 0):
                yield self._take()
                continue
            if id(self) in waker.waiting:
                raise RuntimeError("another task is already waiting for this reply")
            waker.waiting[id(self)] = future = loop.create_future()
            try:
                await future
            except asyncio.CancelledError:
                self.cancel()
                raise
            finally:
                del waker.waiting[id(self)]

    def __await__(self) -> Generator[Any, None, Response]:
        async def whole() -> Response:
            async for _ in self:
                pass
            return self._whole

        return whole().__await__()

    def _wait(self, *, until_done: bool) -> None:
        if os.getpid() != self._process:
            raise _core.Error("a reply does not survive fork(): ask again in the child")
        while not self._core.wait(until_done, _WAIT_MILLISECONDS):
            pass

    def _take(self) -> Response:
        text, tokens, reasoning, calls, scored, prompt, embedding, reason, *counts = (
            self._core.take()
        )
        part = Response(
            text,
            tokens,
            reasoning,
            [ToolCall(*call) for call in calls],
            [ScoredToken(*row) for row in scored],
            [ScoredToken(*row) for row in prompt],
            embedding,
            reason,
            *counts,
        )
        self._whole._append(part)
        return part
