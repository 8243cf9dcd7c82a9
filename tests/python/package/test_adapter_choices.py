"""Sequences and requests that pick adapters, against models with those merged."""

import numpy as np
import pytest
from tiny_adapter import write_adapter
from tiny_chat import VOCABULARY, chat_weights, write_chat_folder
from tiny_folder import write_folder

import packdot

PROMPT = [(5 * i * i + i) % 250 for i in range(150)]
NAMES = [None, "one", "two"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The base, two adapters, and the base with each merged."""
    root, weights = tmp_path_factory.mktemp("adapters"), chat_weights(())
    merged = {None: write_chat_folder(root / "base", ())}
    for seed, targets in enumerate([("_proj.weight",), ("k_proj.weight", "lm_head.weight")], 1):
        name = NAMES[seed]
        own = write_adapter(root / name, weights, seed, targets)
        merged[name] = write_chat_folder(root / f"with_{name}", ())
        write_folder(merged[name], own, vocab_size=VOCABULARY)
    return merged[None], {name: root / name for name in NAMES[1:]}, merged


def bound_on(place):
    """The logits have a deviation of 8. CUDA holds adapters in bf16."""
    return 0.03 if place == "cpu" else 0.4


def test_a_batch_mixes_them(folders, place):
    base, adapters, merged = folders
    model = packdot.LanguageModel(base, adapters=adapters, sequences=4, device=place)
    sequences = {name: model.new_sequence(adapter=name) for name in NAMES}
    lengths = {None: 9, "one": 70, "two": 1}
    first = model.step({sequences[name]: PROMPT[:count] for name, count in lengths.items()})
    fork = model.new_sequence(sequences["one"])
    batch = {sequences[name]: [PROMPT[lengths[name]]] for name in NAMES[::-1]}
    second = model.step(batch | {fork: PROMPT[70:75]})
    for i, name in enumerate(NAMES):
        expected = packdot.LanguageModel(merged[name], device="cpu").logits(PROMPT[:75])
        assert np.abs(first[i] - expected[lengths[name] - 1]).max() < bound_on(place)
        assert np.abs(second[2 - i] - expected[lengths[name]]).max() < bound_on(place)
        assert name != "one" or np.abs(second[3] - expected[74]).max() < bound_on(place)


def test_a_choice_adds_to_those_for_all(folders):
    base, adapters, merged = folders
    both = packdot.LanguageModel(base, loras=adapters["one"], adapters=adapters, device="cpu")
    alone = packdot.LanguageModel(merged["one"], loras=[adapters["two"]], device="cpu")
    actual = both.step({both.new_sequence(adapter="two"): PROMPT})[0]
    assert np.abs(actual - alone.logits(PROMPT)[-1]).max() < bound_on("cpu")


def test_requests_share_passes_but_no_prefixes(folders, place):
    base, adapters, merged = folders
    pair = [(PROMPT[:140], PROMPT[140:])]
    with packdot.Engine(base, adapters=adapters, device=place) as engine:
        for turn in range(2):
            options = {"max_tokens": 8, "temperature": 0}
            replies = [engine.submit(PROMPT, adapter=name, **options) for name in NAMES]
            results = [reply.result() for reply in replies]
            assert [result.reused_tokens for result in results] == [128 * turn] * 3
        assert len({result.text for result in results}) == 3
        for name, result in zip(NAMES, results, strict=True):
            with packdot.Engine(merged[name], device="cpu") as alone:
                scores = [engine.score(pair, adapter=name)[0], alone.score(pair)[0]]
                own, expected = ([each.logprob for each in score.tokens] for score in scores)
                # Rounding the adapter's operands to bf16 in PyTorch moves one of these by 0.74.
                assert own == pytest.approx(expected, abs=0.05 if place == "cpu" else 1.1)
                assert engine.embed([PROMPT], adapter=name)[0] @ alone.embed([PROMPT])[0] > 0.999
                assert place != "cpu" or result.text == alone.generate([PROMPT], **options)[0].text


def test_drafts_are_verified_with_the_adapter(folders):
    base, adapters, merged = folders
    options = {"max_tokens": 24, "temperature": 0}
    expected = packdot.LanguageModel(merged["one"], device="cpu").generate(PROMPT, **options)
    model = packdot.LanguageModel(
        base, loras=adapters["one"], draft=merged["one"], draft_tokens=3, device="cpu"
    )
    answer = model.generate(PROMPT, **options)
    assert answer.tokens == expected.tokens and answer.accepted_tokens > 12


def test_a_checkpoint_merges_them(folders):
    base, adapters, merged = folders
    own = packdot.Checkpoint(base, loras=adapters["two"], type="f16")
    expected = packdot.Checkpoint(merged["two"], type="f16")
    for name in ("output.weight", "blk.1.attn_k.weight"):
        np.testing.assert_allclose(own[name].dequantize(), expected[name].dequantize(), atol=0.004)


def test_mistakes(folders):
    base, adapters, _ = folders
    model = packdot.LanguageModel(base, adapters=adapters, sequences=2, device="cpu")
    with pytest.raises(packdot.Error, match="no adapter three, only one, two"):
        model.new_sequence(adapter="three")
    with pytest.raises(ValueError, match="adapter of its prefix"):
        model.new_sequence(model.new_sequence(), adapter="one")
    with pytest.raises(TypeError, match="map names to paths"):
        packdot.LanguageModel(base, adapters=[adapters["one"]])
    with packdot.Engine(base, device="cpu") as engine, pytest.raises(packdot.Error, match="one"):
        engine.submit("Hi", adapter="one")
