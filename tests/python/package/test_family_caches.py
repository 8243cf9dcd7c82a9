"""The caches of the families with shared layers, latents, indices and n-grams, over many passes."""

import json

import numpy as np
import pytest
import tiny_families
from tiny_chat import tokenizer_files
from tiny_families import assert_close

import packdot

NAMES = ["gemma4", "gemma4-e", "gpt-oss", "glm", "minimax", "flash-next"]


@pytest.fixture(scope="module", params=NAMES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    for name, contents in tokenizer_files().items():
        (folder / name).write_text(json.dumps(contents))
    return tiny_families.save(request.param, folder, vocab_size=288, vocab_size_per_layer_input=288)


def test_prompts_and_steps_of_two_sequences(saved, place):
    model = packdot.LanguageModel(
        saved.folder, device=place, context=512, sequences=2, batch_tokens=32
    )
    tokens, ends = saved.tokens, [0, 0]
    sequences = [model.new_sequence(), model.new_sequence()]
    found, expected = [], []
    # Steps alone, prompts alone, and both in one pass; the longest prompt takes two passes.
    for counts in [(3, 45), (1, 1), (1, 1), (1, 7), (1, 1), (30, 1), (1, 1), (22, 2)] * 8:
        if max(end + count for end, count in zip(ends, counts, strict=True)) > len(tokens):
            break
        inputs = [tokens[end : end + count] for end, count in zip(ends, counts, strict=True)]
        ends = [end + count for end, count in zip(ends, counts, strict=True)]
        found.extend(model.step(dict(zip(sequences, inputs, strict=True))))
        expected.extend(saved.expected[end - 1] for end in ends)
    assert_close(np.array(found), np.array(expected), 0.02)


def test_cuts_and_forks(saved, place):
    model = packdot.LanguageModel(saved.folder, device=place, context=512, sequences=2)
    tokens, sequence = saved.tokens, model.new_sequence()
    found, ends = [], range(len(tokens) - 21, len(tokens))
    for end in ends:
        # Other tokens have been where the sequence now goes on, inside a pooled block too.
        sequence.truncate(min(end - 3, len(sequence.tokens)))
        model.step({sequence: tokens[len(sequence.tokens) : end - 2] + [7, 8, 9, 10]})
        sequence.truncate(end - 2)
        fork = model.new_sequence(sequence)
        found.append(model.step({fork: tokens[len(fork.tokens) : end]})[0])
        del fork
    assert_close(np.array(found), saved.expected[[end - 1 for end in ends]], 0.02)


def test_the_engine_answers_as_transformers_does(saved, place):
    prompts = [saved.tokens[:-30], saved.tokens[:20]]
    with packdot.Engine(saved.folder, device=place, context=512) as engine:
        answers = engine.generate(prompts, max_tokens=20, temperature=0, ignore_end=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = tiny_families.logits_of(saved.model, prompt + answer.tokens)[len(prompt) - 1 : -1]
        behind = logits.max(axis=1) - logits[np.arange(20), answer.tokens]
        assert np.sum(behind > 0.04) <= 1
