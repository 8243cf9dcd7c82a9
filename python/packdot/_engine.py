"""A language model that answers many requests at once."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self, Unpack, cast

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._adapters import Adapters, Loras, open_adapters, with_loras
from packdot._cache import KvOptions, core_options
from packdot._checkpoint import Path, Source, open_core, open_draft
from packdot._device import DeviceLike, own_device
from packdot._reply import Reply, Response, ScoredToken
from packdot._request import (
    AnswerOptions,
    Prompt,
    choices_of,
    read_prompt,
    restricted,
    token_request,
)
from packdot._tokenizer import Tokenizer, chat_json, token_list

_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "enable_thinking",
    "chat_template_kwargs",
)
_POOLINGS = {"last": _core.Pooling.LAST, "mean": _core.Pooling.MEAN}
_NO_ANSWER = AnswerOptions(max_tokens=0, ignore_model_sampling=True)


class RequestOptions(AnswerOptions, total=False):
    adapter: str | None
    logprobs: int | None
    tools: Iterable[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class EngineStatus:
    """What an engine holds now, and from `passes` on what it has done since it was made."""

    running: int
    waiting: int
    cache_bytes: int
    cache_bytes_in_use: int
    passes: int
    prompt_tokens: int
    reused_tokens: int
    output_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely a continuation is."""

    tokens: list[ScoredToken]

    @property
    def logprob(self) -> float:
        """Of all its tokens together."""
        return sum(each.logprob for each in self.tokens)

    @property
    def is_greedy(self) -> bool:
        """Whether each token is the likeliest in its place."""
        return all(each.token == each.alternatives[0][0] for each in self.tokens)


def _several(name: str, items: Iterable[Any]) -> list[Any]:
    listed = [items] if isinstance(items, str) else list(items)
    if isinstance(items, str) or any(isinstance(each, Mapping | int) for each in listed):
        raise TypeError(f"{name} must be a list of them, even if there is only one")
    return listed


class Engine:
    """Runs a model on a thread of its own. All threads and tasks that use it share its batches.

    Args:
        source, type, pure, force, tokenizer, loras, kv, draft, draft_tokens: As for LanguageModel.
        adapters: LoRA adapters by name, of which each request may pick one as its `adapter`.
        device: The engine opens one like it for itself.
        context: The most tokens in a request. The default is as trained, if the cache holds that.
        sequences: The most requests in one pass: by default 256 on CUDA, and otherwise 16.
        batch_tokens: The most tokens in one pass.
        cache_memory: The most MiB for the cache. The default goes by what is free.
        prefix_cache: Keeps the pages of finished requests, for prompts that begin alike.
        queue: The most requests that wait. More raise QueueFullError. By default there is no limit.
    """

    def __init__(
        self,
        source: Source,
        *,
        type: str | None = None,
        pure: bool = False,
        force: bool = False,
        tokenizer: Path | None = None,
        loras: Loras = (),
        adapters: Adapters | None = None,
        device: DeviceLike = "auto",
        kv: KvOptions | str = "f16",
        context: int | None = None,
        sequences: int | None = None,
        batch_tokens: int | None = None,
        cache_memory: float | None = None,
        prefix_cache: bool = True,
        queue: int | None = None,
        draft: Source = "auto",
        draft_tokens: int | None = None,
    ) -> None:
        options = core_options(kv)
        if cache_memory is not None and not cache_memory > 0:
            raise ValueError(f"cache_memory must be above 0, not {cache_memory}")
        own = own_device(device)
        checkpoint = open_core(
            source, _core.ModelUse.LOGITS, type=type, pure=pure, force=force, tokenizer=tokenizer
        )
        checkpoint = with_loras(checkpoint, loras)
        sizes = (context or 0, sequences or 0, batch_tokens or 0)
        cache_bytes = int((cache_memory or 0) * 2**20)
        self._core = _core.Engine(
            checkpoint,
            own._core,
            *sizes,
            options,
            cache_bytes,
            prefix_cache,
            queue,
            open_draft(draft, draft_tokens),
            open_adapters(checkpoint, adapters),
        )
        self.tokenizer = Tokenizer._around(self._core.tokenizer())
        self.context: int = self._core.context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels every request, and frees the model."""
        self._core.close()

    @property
    def status(self) -> EngineStatus:
        """As of the latest pass."""
        return EngineStatus(*self._core.status())

    def submit(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Reply:
        """Starts an answer. The options are those of `LanguageModel.stream`, and these.

        Args:
            adapter: The name of one of the engine's `adapters`.
            logprobs: Asks for log-probabilities, with this many alternatives for each token.
            tools, tool_choice, parallel_tool_calls, reasoning_effort: As in OpenAI's API.
            chat_template_kwargs: More variables for the template.
        """
        return self._submit([self._request(prompt, options)])[0]

    def generate(
        self, prompts: Iterable[Prompt], **options: Unpack[RequestOptions]
    ) -> list[Response]:
        """The answers to several prompts, in their order. It takes the options of `submit`."""
        reusable = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        each = cast(RequestOptions, reusable)
        return self._finish(
            [self._request(prompt, each) for prompt in _several("prompts", prompts)]
        )

    def score(
        self,
        pairs: Iterable[tuple[str | Iterable[int], str | Iterable[int]]],
        *,
        adapter: str | None = None,
    ) -> list[Score]:
        """The likelihood of each continuation after its context.

        Each of the two is a text, which is encoded alone and without the template, or tokens.
        """
        requests = []
        for context, continuation in pairs:
            before = self._tokens(context, start=True, control=True)
            if not before:
                raise ValueError("a context is empty, and the model has no start token")
            tokens = before + self._tokens(continuation, control=True)
            request = token_request(self.tokenizer, tokens, _NO_ANSWER)
            request.score_from, request.logprobs = len(before), 1
            request.adapter = adapter or ""
            requests.append(request)
        return [Score(response.prompt_logprobs) for response in self._finish(requests)]

    def embed(
        self,
        texts: Iterable[str | Iterable[int]],
        *,
        pooling: Literal["last", "mean"] | None = None,
        adapter: str | None = None,
    ) -> npt.NDArray[np.float32]:
        """[texts, width], with rows of length 1. By default it pools as the model's file says."""
        if pooling is not None and pooling not in _POOLINGS:
            raise ValueError(f'pooling must be "last" or "mean", not {pooling!r}')
        requests = []
        for text in _several("texts", texts):
            request = token_request(
                self.tokenizer, self._tokens(text, start=True, end=True), _NO_ANSWER
            )
            request.pooling = self._core.pooling if pooling is None else _POOLINGS[pooling]
            request.adapter = adapter or ""
            requests.append(request)
        rows = [response.embedding for response in self._finish(requests)]
        return np.array(rows, np.float32).reshape(-1, self._core.width)

    def _tokens(self, text: str | Iterable[int], **how: bool) -> list[int]:
        if isinstance(text, bytes | bytearray):
            raise TypeError("a text must not be bytes: decode them")
        return (
            self.tokenizer.encode(text, **how)
            if isinstance(text, str)
            else token_list("tokens", text)
        )

    def _request(self, prompt: Prompt, options: RequestOptions) -> _core.Request:
        if unknown := options.keys() - RequestOptions.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)}")
        messages, tokens = read_prompt(self.tokenizer, prompt, options.get("raw", False))
        settings = {k: v for k in _CHAT_OPTIONS if (v := options.get(k)) is not None}
        if messages:
            chat = chat_json(messages, response_format=options.get("response_format"), **settings)
            request = _core.Request.of_chat(self.tokenizer._core, chat, choices_of(options))
            restricted(request, options)
        elif settings:
            raise ValueError(f"{min(settings)} needs the chat template")
        else:
            request = token_request(self.tokenizer, tokens, options)
        request.logprobs = options.get("logprobs")
        request.adapter = options.get("adapter") or ""
        return request

    def _submit(self, requests: list[_core.Request]) -> list[Reply]:
        return [Reply(core, self._core) for core in self._core.submit(requests)]

    def _finish(self, requests: list[_core.Request]) -> list[Response]:
        replies = self._submit(requests)
        try:
            responses = [reply.result() for reply in replies]
        finally:
            for reply in replies:
                reply.cancel()
        if any(response.reason == "cancelled" for response in responses):
            raise _core.Error("the engine was closed")
        return responses
