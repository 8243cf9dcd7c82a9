"""The makers' sampling settings, penalties, and what ends an answer."""

import json

import pytest
from tiny_chat import END, PAUSE, THINK, THOUGHT, Gguf, edit_json, write_bigram_folder


@pytest.fixture
def looping(tmp_path):
    """It repeats "z" until a penalty of more than 5 makes it end with "."."""
    return write_bigram_folder(tmp_path / "model", {"\n": {"z": 50}, "z": {"z": 50, ".": 45}})


def answer(packdot, model, *options):
    return packdot("run", model, "-p", "x", "-n", 9, "-t", 1, *options).stdout.removesuffix("\n")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "z" * 9),
        (["--repetition-penalty", 1.2], "z."),
        (["--repeat-penalty", 1.1], "z" * 9),
        (["--presence-penalty", 6], "z."),
        (["--presence-penalty", 2], "z" * 9),
        (["--frequency-penalty", 2], "zzz."),
        (["--frequency-penalty", 2, "--penalty-window", 2], "z" * 9),
    ],
)
def test_penalties(packdot, looping, options, expected):
    assert answer(packdot, looping, "--temp", 0, *options) == expected


def test_the_makers_settings_lie_between_ours_and_the_options(packdot, looping, tmp_path):
    edit_json(looping / "generation_config.json", repetition_penalty=1.2, do_sample=False)
    packdot("quantize", looping, tmp_path / "m.gguf", "--type", "f32")
    for model in [looping, tmp_path / "m.gguf"]:
        assert answer(packdot, model) == "z."
        assert "seed" not in packdot("run", model, "-p", "x").stderr
        assert answer(packdot, model, "--repetition-penalty", 1) == "z" * 9
        assert answer(packdot, model, "--ignore-model-sampling") == "z" * 9


def test_suppressed_tokens_never_come(packdot, tmp_path):
    folder = write_bigram_folder(tmp_path / "model", {"\n": {"a": 50, "b": 40}})
    edit_json(folder / "generation_config.json", suppress_tokens=[ord("a"), 258883])
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f32")
    assert answer(packdot, folder) == answer(packdot, tmp_path / "m.gguf") == "b"


def test_the_keys_of_llama_cpp(packdot, looping, tmp_path):
    hot = {"temp": (100.0, "FLOAT32"), "top_k": (20, "INT32"), "min_p": (0.0, "FLOAT32")}
    (path,) = Gguf.convert(packdot, looping).write(
        tmp_path / "m.gguf", {f"general.sampling.{k}": v for k, v in hot.items()}
    )
    asked = answer(packdot, looping, "--seed", 1, "--temp", 100, "--top-k", 20, "--min-p", 0)
    assert answer(packdot, path, "--seed", 1) == asked != answer(packdot, looping, "--seed", 1)


def test_a_setting_that_packdot_lacks_is_refused_by_name(packdot, looping):
    edit_json(looping / "generation_config.json", no_repeat_ngram_size=3)
    assert "no_repeat_ngram_size" in packdot.refusal("run", looping, "-p", "x")
    assert answer(packdot, looping, "--ignore-model-sampling") == "z" * 9


def chain(*tokens):
    return {before: {after: 50} for before, after in zip(["\n", *tokens], tokens, strict=False)}


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["c,d"], "ab"), (["d", "bc"], "a"), (["c,x"], "abc,de"), (["ex"], "abc,de")],
)
def test_stop_strings(packdot, tmp_path, stops, expected):
    model = write_bigram_folder(tmp_path / "model", chain(*"abc,de"))
    assert answer(packdot, model, *(f"--stop={stop}" for stop in stops)) == expected
    edit_json(model / "generation_config.json", stop_strings=stops)
    assert answer(packdot, model) == expected


def respell(model, token, **fields):
    path = model / "tokenizer.json"
    added = json.loads(path.read_text())["added_tokens"]
    edit_json(path, added_tokens=[each | fields if each["id"] == token else each for each in added])


@pytest.mark.parametrize("spelling", ["</s>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"])
def test_what_ends_an_answer_in_llama_cpp_ends_it_here(packdot, tmp_path, spelling):
    model = write_bigram_folder(tmp_path / "model", chain("a", PAUSE, "b", END))
    assert answer(packdot, model) == "ab"
    respell(model, PAUSE, content=spelling)
    assert answer(packdot, model) == "a"


def test_reasoning_marks_stay_visible_as_control_tokens(packdot, tmp_path):
    model = write_bigram_folder(tmp_path / "model", chain(THINK, "a", THOUGHT, PAUSE, "b"))
    for token in [THINK, THOUGHT]:
        respell(model, token, special=True)
    assert answer(packdot, model) == "<think>a</think>b"
