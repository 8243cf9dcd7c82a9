#!/usr/bin/env python3
"""Runs a GGUF file in vLLM with the plugin, and times its decode or checks its logits.

It prints a Markdown table after vLLM's own log, and needs vLLM and the Python package.
"""

import argparse
import json
import statistics
import time
from typing import Any

import numpy as np
from common import print_row, run, start_table

import packdot

PROMPT_TOKENS, SETTLING, STEPS, TURNS = 128, 8, 128, 5
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string, and explain it.",
    "Summarise the history of the printing press in three sentences for a child of ten.",
]
ANSWER_TOKENS = 32


def open_engine(options: argparse.Namespace, **settings: Any) -> Any:
    import vllm

    usual = {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    return vllm.LLM(options.model, **usual | settings | options.engine)


def generate(engine: Any, prompts: list[list[int]], tokens: int, **settings: Any) -> list[Any]:
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **settings)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return [each.outputs[0] for each in engine.generate(requests, greedy, use_tqdm=False)]


def random_prompts(engine: Any, lengths: list[int]) -> list[list[int]]:
    vocabulary, random = engine.model_config.get_vocab_size(), np.random.default_rng(0)
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


def decode_rates(engine: Any, sequences: int) -> list[float]:
    """Each is from the difference between a long run and a short one, which has their prompts."""
    prompts = random_prompts(engine, [PROMPT_TOKENS] * sequences)

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        generate(engine, prompts, tokens)
        return time.perf_counter() - start

    seconds(SETTLING)
    return [
        sequences * STEPS / (seconds(SETTLING + STEPS) - seconds(SETTLING)) for _ in range(TURNS)
    ]


def report_speed(options: argparse.Namespace) -> None:
    engine = open_engine(options, max_model_len=1024, max_num_seqs=max(options.sequences))
    rates = {count: decode_rates(engine, count) for count in options.sequences}
    start_table("Sequences", "Decode, tokens/s", "Slowest turn", "Fastest turn")
    for count, turns in rates.items():
        figures = count, statistics.median(turns), min(turns), max(turns)
        print_row([f"{each:,.0f}" for each in figures])


def prompts_for(engine: Any, model: str) -> list[list[int]]:
    try:
        tokenizer = packdot.Tokenizer(model)
        return [tokenizer.encode_chat([{"role": "user", "content": each}]) for each in QUESTIONS]
    except packdot.Error:  # random weights come without a chat template
        return random_prompts(engine, [5, 40, 101])


def log_softmax(logits: Any) -> Any:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def report_logits(options: argparse.Namespace) -> None:
    """The prompts are one batch, and all but the first logits of each come from captured steps."""
    engine = open_engine(
        options, max_model_len=256, max_num_seqs=4, max_logprobs=-1, logprobs_mode="raw_logits"
    )
    prompts, vocabulary = prompts_for(engine, options.model), engine.model_config.get_vocab_size()
    answers = generate(engine, prompts, ANSWER_TOKENS, logprobs=vocabulary, flat_logprobs=True)
    own = packdot.LanguageModel(options.model, device=options.device, context=256)
    found, wanted = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids, values = (
            np.reshape(each, (ANSWER_TOKENS, -1))
            for each in (answer.logprobs.token_ids, answer.logprobs.logprobs)
        )
        found.append(np.full((ANSWER_TOKENS, vocabulary), np.nan))
        np.put_along_axis(found[-1], ids, values, 1)
        wanted.append(own.logits([*prompt, *answer.token_ids[:-1]])[-ANSWER_TOKENS:])
    actual, expected = np.vstack(found), np.vstack(wanted)
    p, q = log_softmax(expected), log_softmax(actual)
    start_table("Against packdot", "Value")
    for name, value in {
        "Deviation of the logits": expected.std(),
        "Largest error": np.abs(actual - expected).max(),
        "RMS error": np.sqrt(np.square(actual - expected).mean()),
        "KL divergence": (np.exp(p) * (p - q)).sum(1).mean(),
        "Same best token": (actual.argmax(1) == expected.argmax(1)).mean(),
    }.items():
        print_row([name, f"{value:.3g}"])


def main() -> None:
    reports = {"speed": report_speed, "logits": report_logits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=reports)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--device", default="cuda:0:bf16", help="of packdot's own logits")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON for vllm.LLM")
    options = parser.parse_args()
    run(reports[options.report], options)


if __name__ == "__main__":
    main()
