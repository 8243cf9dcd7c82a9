"""Text to tokens and back."""

import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from packdot import _core
from packdot._checkpoint import Checkpoint, Path, Source

Message: TypeAlias = Mapping[str, Any]


def token_list(name: str, tokens: Iterable[int]) -> list[int]:
    """Takes any integers, also those in an array."""
    try:
        numbers = [operator.index(token) for token in tokens]
    except TypeError as error:
        raise TypeError(f"{name} must be a sequence of integers: {error}") from None
    if any(not 0 <= number < 2**31 for number in numbers):
        raise ValueError(f"{name} has a token that is negative, or beyond any vocabulary")
    return numbers


def checked_text(name: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at {error.start}") from None
    return text


def _content(content: Any) -> str:
    """Takes OpenAI's list of parts too."""
    if not isinstance(content, list | tuple):
        return checked_text("a message's content", content)
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text":
            raise ValueError(f"a message's parts must be of type text, not {kind}")
    return "\n".join(checked_text("a part's text", part.get("text")) for part in content)


def _message(message: Message) -> Message:
    if not isinstance(message, Mapping) or not (
        "role" in message and ("content" in message or "tool_calls" in message)
    ):
        raise ValueError(f"each of messages must have a role and a content, not {message!r}")
    checked = {**message, "role": checked_text("a role", message["role"])}
    if message.get("content") is not None or not message.get("tool_calls"):
        checked["content"] = _content(message.get("content"))
    return checked


def chat_json(messages: Iterable[Message], **settings: object) -> str:
    """A request in OpenAI's form."""
    return json.dumps(
        {"messages": [_message(each) for each in messages], **settings}, default=_plain
    )


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a chat cannot hold a {type(value).__name__}")


class Tokenizer:
    """A model's tokenizer and chat template. Threads may share it.

    The arguments are as for `Checkpoint`, but a folder needs no weights, and none are downloaded.
    """

    def __init__(self, source: Source, *, tokenizer: Path | None = None) -> None:
        if isinstance(source, Checkpoint):
            self._adopt(_core.Tokenizer(Checkpoint(source, tokenizer=tokenizer)._core))
        else:
            self._adopt(_core.Tokenizer(_core.Checkpoint.open_metadata(source, tokenizer)))

    @classmethod
    def _around(cls, core: _core.Tokenizer) -> "Tokenizer":
        tokenizer = cls.__new__(cls)
        tokenizer._adopt(core)
        return tokenizer

    def _adopt(self, core: _core.Tokenizer) -> None:
        self._core = core
        self.start_token: int | None = self._core.start_token
        """The token that the model expects before every text, if any."""
        self.end_tokens: list[int] = self._core.end_tokens
        """The tokens with which it ends an answer."""

    def __len__(self) -> int:
        return self._core.size

    def encode(
        self, text: str, *, start: bool = False, control: bool = False, end: bool = False
    ) -> list[int]:
        """The tokens of a text.

        Args:
            start: Begins with the start token, if the model has one.
            control: Turns spellings such as "<|im_end|>" into control tokens, not text.
            end: Appends the end token, if the model wants one after every plain text.
        """
        return self._core.encode(checked_text("text", text), start, control, end)

    def encode_chat(
        self,
        messages: Iterable[Message],
        *,
        add_generation_prompt: bool = True,
        enable_thinking: bool | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for messages of a "role" and a "content", whose control tokens stay text.

        A content is a string, or a list of parts like {"type": "text", "text": "Hi"}. Tools,
        their calls and their results are in OpenAI's form.
        """
        chat = chat_json(
            messages,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=enable_thinking,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._core.encode_chat(chat)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of tokens, with U+FFFD for bytes that form no character."""
        return self._core.decode(token_list("tokens", tokens)).decode(errors="replace")
