"""The settings of an answer, which LanguageModel and Engine share."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

from packdot import _core
from packdot._seed import checked_seed
from packdot._tokenizer import Message, Tokenizer, checked_text, token_list

Prompt: TypeAlias = str | Iterable[Message] | Iterable[int]


class AnswerOptions(TypedDict, total=False):
    raw: bool
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_window: int | None
    stop: str | Iterable[str] | None
    ignore_model_sampling: bool
    seed: int | None
    enable_thinking: bool | None
    logit_bias: Mapping[int, float] | None
    allowed_tokens: Iterable[int] | None
    ignore_end: bool
    response_format: Mapping[str, Any] | None


_PLAIN_CHOICES = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "penalty_window",
)


def stop_strings(stop: str | Iterable[str]) -> list[str]:
    return [checked_text("stop", each) for each in ([stop] if isinstance(stop, str) else stop)]


def choices_of(options: AnswerOptions) -> _core.AnswerChoices:
    given = {name: options.get(name) for name in _PLAIN_CHOICES}
    if (seed := options.get("seed")) is not None:
        given["seed"] = checked_seed(seed)
    if (stop := options.get("stop")) is not None:
        given["stop"] = stop_strings(stop)
    given["ignore_model"] = options.get("ignore_model_sampling")
    choices = _core.AnswerChoices()
    for name, value in given.items():
        try:
            if value is not None:
                setattr(choices, name, value)
        except TypeError:
            raise TypeError(f"{name} cannot be {value!r}") from None
    return choices


def read_prompt(tokenizer: Tokenizer, prompt: Prompt, raw: bool) -> tuple[list[Message], list[int]]:
    """Its messages, or else its tokens."""
    if isinstance(prompt, bytes | bytearray):
        raise TypeError("prompt must not be bytes: decode them")
    if isinstance(prompt, str):
        if raw:
            return [], tokenizer.encode(prompt, start=True, control=True, end=True)
        return [{"role": "user", "content": prompt}], []
    items: list[Any] = list(prompt)
    if not items or not isinstance(items[0], Mapping):
        return [], token_list("prompt", items)
    if raw:
        raise ValueError("raw skips the chat template, so the prompt cannot be messages")
    return items, []


def restricted(request: _core.Request, options: AnswerOptions) -> _core.Request:
    biases = options.get("logit_bias") or {}
    allowed = options.get("allowed_tokens")
    tokens = [] if allowed is None else token_list("allowed_tokens", allowed)
    if allowed is not None and not tokens:
        raise ValueError("allowed_tokens is empty")
    request.restrict(
        dict(zip(token_list("logit_bias", biases), map(float, biases.values()), strict=True)),
        tokens,
        options.get("ignore_end", False),
    )
    return request


def token_request(tokenizer: Tokenizer, tokens: list[int], options: AnswerOptions) -> _core.Request:
    form = json.dumps(options.get("response_format"))
    raw = options.get("raw", False)
    request = _core.Request.of_tokens(tokenizer._core, tokens, form, choices_of(options), raw)
    return restricted(request, options)
