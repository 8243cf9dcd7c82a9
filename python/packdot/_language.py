"""Language models."""

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._adapters import Adapters, Loras, open_adapters, with_loras
from packdot._cache import KvOptions, core_options
from packdot._checkpoint import Path, Source, open_core, open_draft
from packdot._device import DeviceLike, device_in_use, own_device
from packdot._request import AnswerOptions, Prompt, read_prompt, token_request
from packdot._tokenizer import Tokenizer, token_list


@dataclasses.dataclass(frozen=True)
class Generation:
    """An answer. Its `tokens` leave out the end token.

    Attributes:
        reason: "end token", "stop string", "token limit" or "context full".
        reused_tokens: Those of the prompt that were in the cache. `prefill_tokens` are the rest.
        drafted_tokens: Those that speculative decoding has verified, with `accepted_tokens`.
    """

    text: str
    tokens: list[int]
    reason: str
    reused_tokens: int
    prefill_tokens: int
    prefill_seconds: float
    decode_seconds: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __str__(self) -> str:
        return self.text


class Stream(Iterator[str]):
    """An answer in pieces of text, each computed when it is asked for."""

    def __init__(self, answer: _core.Answer) -> None:
        self._answer = answer

    def __next__(self) -> str:
        while (text := self._answer.step()) is not None:
            if text:
                return text
        raise StopIteration

    def finish(self) -> Generation:
        """Computes whatever is left, and returns the whole answer."""
        for _ in self:
            pass
        return Generation(*self._answer.result())


class Sequence:
    """The cached tokens of one conversation, from `LanguageModel.new_sequence`."""

    def __init__(self, core: _core.Sequence) -> None:
        self._core = core

    @property
    def tokens(self) -> list[int]:
        """A copy of them."""
        return self._core.tokens()

    @property
    def cached_tokens(self) -> int:
        """How many of them the next call need not compute again. A cut or a fork can lower it."""
        return self._core.cached_tokens()

    def truncate(self, length: int) -> None:
        """Forgets every token from `length` on."""
        self._core.truncate(length)


class GenerateOptions(AnswerOptions, total=False):
    sequence: Sequence | None


class LanguageModel:
    """A language model on one device. Threads that share it take turns.

    Args:
        source: A GGUF file, a Hugging Face folder, OWNER/NAME[:TYPE] on the hub, or a Checkpoint.
        type: Quantises the weights as they load: a format, or "q4_k_m".
        pure, force, tokenizer: As for Checkpoint.
        loras: LoRA adapters for every sequence, or a mapping from each to its factor. Each is a
            PEFT folder, a GGUF file or a hub name, and runs beside the packed weights.
        adapters: More of them by name, of which each `new_sequence` may pick one.
        kv: How the KV cache is kept: "f16", "compact", a page format, or KvOptions.
        context: The most tokens in a sequence. The default is as trained, up to 8192.
        sequences: The most alive at once. A call that names none uses the model's own, which then
            counts too.
        batch_tokens: The most tokens in one pass. The default is 512, or up to 4096 with experts.
        snapshot_memory: The most MiB for the states that recurrent layers can go back to.
        draft: For speculative decoding: "auto", "none", "ngram", "mtp", or a smaller model.
        draft_tokens: The drafts in each pass. The default is as many as pay.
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
        sequences: int = 1,
        batch_tokens: int | None = None,
        snapshot_memory: int = 1024,
        draft: Source = "auto",
        draft_tokens: int | None = None,
    ) -> None:
        options = core_options(kv)
        self.device = own_device(device)
        checkpoint = open_core(
            source, _core.ModelUse.LOGITS, type=type, pure=pure, force=force, tokenizer=tokenizer
        )
        checkpoint = with_loras(checkpoint, loras)
        sizes = (context or 0, sequences, batch_tokens or 0)
        drafts = open_draft(draft, draft_tokens)
        self._core = _core.LanguageModel(
            checkpoint,
            self.device._core,
            *sizes,
            options,
            snapshot_memory,
            drafts,
            open_adapters(checkpoint, adapters),
        )
        self.device = device_in_use(self.device, self._core.device_name)
        self._settings = checkpoint.without_tensors()
        self._own_turns: dict[int, threading.RLock] = {}
        self.context: int = self._core.context
        self.vocabulary: int = self._core.vocabulary
        self.weight_bytes: int = self._core.weight_bytes
        self.experts: int = self._core.experts
        """In a layer, or 0. Each token goes to `chosen_experts` of them."""
        self.chosen_experts: int = self._core.chosen_experts
        self.sliding_window: int = self._core.sliding_window
        """The most keys that a query sees in the layers that have a window, or 0."""
        self.recurrent_layers: int = self._core.recurrent_layers
        self.state_bytes: int = self._core.state_bytes
        """Of those layers, for a sequence or a snapshot."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's own. Only text needs one."""
        return Tokenizer._around(_core.Tokenizer(self._settings))

    @property
    def _own_turn(self) -> "threading.RLock":
        """A child of fork needs its own, since it lacks the thread that may have the parent's."""
        return self._own_turns.setdefault(os.getpid(), threading.RLock())

    @functools.cached_property
    def _own_sequence(self) -> Sequence:
        return self.new_sequence()

    def new_sequence(
        self, prefix: Sequence | None = None, *, adapter: str | None = None
    ) -> Sequence:
        """An empty sequence, with any of the `adapters`, or one that shares `prefix`'s pages."""
        if prefix is not None and adapter is not None:
            raise ValueError("a sequence has the adapter of its prefix")
        shared = None if prefix is None else prefix._core
        return Sequence(_core.Sequence(self._core, shared, adapter or ""))

    def logits(self, tokens: Iterable[int]) -> npt.NDArray[np.float32]:
        """[tokens, vocabulary]: the prediction after each token of a new text."""
        numbers = token_list("tokens", tokens)
        with self._own_turn:
            return self._core.logits(self._own_sequence._core, numbers).reshape(-1, self.vocabulary)

    def step(self, inputs: Mapping[Sequence, Iterable[int]]) -> npt.NDArray[np.float32]:
        """Appends tokens to each sequence, in one batch. Returns [sequences, vocabulary] logits."""
        batch = [(each._core, token_list("inputs", tokens)) for each, tokens in inputs.items()]
        return self._core.step(batch).reshape(-1, self.vocabulary)

    def stream(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        penalty_window: int | None = None,
        stop: str | Iterable[str] | None = None,
        ignore_model_sampling: bool = False,
        seed: int | None = None,
        enable_thinking: bool | None = None,
        logit_bias: Mapping[int, float] | None = None,
        allowed_tokens: Iterable[int] | None = None,
        ignore_end: bool = False,
        response_format: Mapping[str, Any] | None = None,
        sequence: Sequence | None = None,
    ) -> Stream:
        """Answers a prompt piece by piece.

        A setting that is None is as the model's makers recommend, or else as in docs/text.md.

        Args:
            prompt: A user's message, a list of messages with a "role" and a "content", or tokens.
            raw: Continues a text as it is, without the chat template.
            temperature: 0 always takes the likeliest token.
            penalty_window: The penalties see only this many of the latest tokens; -1 is all.
            stop: The answer ends before the first of these that it holds.
            ignore_model_sampling: Leaves out the makers' settings.
            seed: Makes sampling repeatable. The default is random.
            enable_thinking: For reasoning models. By default the template decides.
            logit_bias: Is added to the logits of these tokens.
            allowed_tokens: The only ones that may be picked.
            ignore_end: Goes on past end tokens.
            response_format: As in OpenAI's API, or {"type": "regex", "pattern": ...}, or
                {"type": "grammar", "grammar": ...} in GBNF.
            sequence: Keeps the conversation. Whatever it has in common with the start of the prompt
                is not computed again. Another call on it ends this answer, with an Error, so give
                each concurrent answer its own.
        """
        messages, tokens = read_prompt(self.tokenizer, prompt, raw)
        if messages:
            # All of the text keeps to a format, which leaves no place for reasoning.
            direct = response_format is not None and enable_thinking is None
            tokens = self.tokenizer.encode_chat(
                messages,
                enable_thinking=enable_thinking,
                chat_template_kwargs={"enable_thinking": False} if direct else None,
            )
        elif enable_thinking is not None:
            warnings.warn("enable_thinking does nothing without the chat template", stacklevel=2)
        options = AnswerOptions(
            raw=raw,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            penalty_window=penalty_window,
            stop=stop,
            ignore_model_sampling=ignore_model_sampling,
            seed=seed,
            logit_bias=logit_bias,
            allowed_tokens=allowed_tokens,
            ignore_end=ignore_end,
            response_format=response_format,
        )
        request = token_request(self.tokenizer, tokens, options)
        core = (sequence or self._own_sequence)._core
        return Stream(_core.Answer(core, self.tokenizer._core, request))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
        """The whole answer at once. It takes the options of `stream`."""
        with contextlib.nullcontext() if options.get("sequence") else self._own_turn:
            return self.stream(prompt, **options).finish()
