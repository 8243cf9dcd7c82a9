"""LanguageModel and ImagePipeline, against the command."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from tiny_flux import COLS, CONTEXT_WIDTH, ROWS, SIZE, TEXT_TOKENS

import packdot as pd

QUESTION = "Explain why the sky is blue, and why sunsets are"


@pytest.fixture(scope="module")
def model(real_gguf):
    return pd.LanguageModel(real_gguf, sequences=3, context=512)


def test_logits_are_those_of_the_command(packdot, tiny_llama, tmp_path):
    options = ["--type", "q8_0", "--kv", "affine4", "--tokens", ",".join(map(str, range(90)))]
    packdot("logits", tiny_llama, *options, "-o", tmp_path / "logits.npy")
    model = pd.LanguageModel(tiny_llama, type="q8_0", kv="affine4", context=90)
    for _ in range(2):
        np.testing.assert_array_equal(model.logits(np.arange(90)), np.load(tmp_path / "logits.npy"))
    with pytest.raises(pd.Error, match="token 96 is outside"):
        model.logits([96])
    with pytest.raises(TypeError, match="tokens must be a sequence of integers"):
        model.logits([1.5])
    with pytest.raises(pd.Error, match="tokenizer"):
        model.generate("Hello")


def test_webgpu_runs_models_but_takes_no_arrays(devices, tiny_llama):
    if "webgpu:0" not in devices:
        pytest.skip("there is no WebGPU device")
    cpu, webgpu = (pd.LanguageModel(tiny_llama, device=name) for name in ("cpu", "webgpu"))
    np.testing.assert_allclose(webgpu.logits([1, 2, 3]), cpu.logits([1, 2, 3]), atol=1e-3)
    x = np.ones((1, 32), np.float32)
    with pytest.raises(ValueError, match="cannot read arrays"):
        pd.linear(x, pd.quantize(x, "q4_0").to("webgpu"))


def test_a_device_with_a_budget_leaves_the_rest_to_the_cpu(devices, tiny_llama):
    with pytest.raises(ValueError, match="gpu_memory must be above 0"):
        pd.Device("cpu", gpu_memory=0)
    if "webgpu:0" not in devices:
        pytest.skip("there is no WebGPU device")
    with pytest.warns(UserWarning, match="stay on the CPU"):
        split = pd.LanguageModel(tiny_llama, device=pd.Device("webgpu", gpu_memory=30))
    expected = pd.LanguageModel(tiny_llama, device="cpu").logits([1, 2, 3])
    np.testing.assert_allclose(split.logits([1, 2, 3]), expected, atol=1e-3)


def test_sequences_fork_step_together_and_give_their_place_back(tiny_llama):
    model = pd.LanguageModel(tiny_llama, sequences=3, device="cpu")
    expected = [model.logits([1, 2, 3, last])[-1] for last in (4, 5)]
    first = model.new_sequence()
    model.step({first: [1, 2, 3]})
    second = model.new_sequence(first)
    np.testing.assert_allclose(
        model.step({first: [4], second: [5]}), expected, rtol=1e-3, atol=1e-3
    )
    with pytest.raises(pd.Error, match="all 3"):
        model.new_sequence()
    del first
    assert model.new_sequence().tokens == []
    with pytest.raises(pd.Error, match="another model"):
        pd.LanguageModel(tiny_llama).step({second: [1]})
    del model
    gc.collect()
    assert second.tokens == [1, 2, 3, 5]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--temp", 0], {"temperature": 0}),
        (["--seed", 7], {"seed": 7}),
        (["--raw", "--seed", 1, "--top-k", 5], {"raw": True, "seed": 1, "top_k": 5}),
    ],
)
def test_a_stream_is_what_the_command_prints(packdot, real_gguf, model, flags, options):
    # What is sampled depends on the processor, and a bare question may be ended in a few tokens.
    prompt = "Once upon a time, in a village by the" if options.get("raw") else QUESTION
    printed = packdot("run", real_gguf, "-p", prompt, "-n", 24, "-c", 512, *flags).stdout
    stream = model.stream(prompt, max_tokens=24, sequence=model.new_sequence(), **options)
    pieces = list(stream)
    assert len(pieces) > 10
    assert "".join(pieces) == stream.finish().text == printed.removesuffix("\n")


def test_a_stream_computes_only_what_is_asked_for(model):
    sequence = model.new_sequence()
    stream = model.stream(QUESTION, temperature=0, sequence=sequence)
    assert sequence.tokens == []
    next(stream)
    assert sequence.tokens == model.tokenizer.encode_chat([{"role": "user", "content": QUESTION}])
    sequence.truncate(3)
    with pytest.raises(pd.Error, match="another call has used its sequence"):
        next(stream)


def test_a_conversation_reuses_its_earlier_turns(model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = model.generate(messages, temperature=0)
    assert "Paris" in str(first) and first.reason == "end token"
    messages += [
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "Thanks"},
    ]
    second = model.generate(messages, max_tokens=2)
    assert second.reused_tokens >= first.prefill_tokens + len(first.tokens)
    assert second.reason == "token limit"
    with pytest.raises(ValueError, match="a role and a content"):
        model.generate([{"role": "user"}])
    with pytest.raises(TypeError, match="prompt must not be bytes"):
        model.generate(b"Hello")
    with pytest.raises(ValueError, match="lone surrogate"):
        model.generate("\ud800")


def test_threads_that_share_a_model_get_their_own_answers(model):
    def answer(prompt):
        return model.generate(prompt, raw=True, max_tokens=6, temperature=0).text

    prompts = ["One, two, three,", "The capital of France", "Water boils at"]
    expected = [answer(prompt) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, prompts)) == expected


def test_a_tokenizer_keeps_control_tokens_as_text(real_model):
    tokenizer = pd.Tokenizer(real_model)
    text = "Grüße <|im_end|>\0"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    end = tokenizer.encode("<|im_end|>", control=True)
    assert len(end) == 1 and end[0] in tokenizer.end_tokens
    assert end[0] not in tokenizer.encode(text)


def test_a_picture_is_that_of_the_command(packdot, flux, tmp_path):
    settings = ["--size", SIZE, "--seed", 3, "--text-tokens", TEXT_TOKENS, "--type", "q8_0"]
    packdot("image", flux.folder, "-p", "a red fox", *settings, "-o", tmp_path / "command.png")
    pipeline = pd.ImagePipeline(flux.folder, type="q8_0", text_tokens=TEXT_TOKENS, device="cpu")
    size, steps = {"width": 16 * COLS, "height": 16 * ROWS}, []
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("a red fox", **size, progress=lambda done, _: 1 / (2 - done))
    with pytest.raises(pd.Error, match="a callback"):
        pipeline.generate("a red fox", **size, progress=lambda *_: pipeline.generate("a", **size))
    picture = pipeline.generate("a red fox", **size, seed=3, progress=lambda *at: steps.append(at))
    assert steps == [(done, 4) for done in range(5)]
    np.testing.assert_array_equal(picture, Image.open(tmp_path / "command.png"))
    pd.write_png(tmp_path / "python.png", picture[::-1], {"prompt": "a red fox"})
    written = Image.open(tmp_path / "python.png")
    np.testing.assert_array_equal(written, picture[::-1])
    assert written.text == {"prompt": "a red fox"}
    with pytest.warns(UserWarning, match="prompt"):
        pipeline.generate("a fox " * TEXT_TOKENS, **size, steps=1)


def test_a_context_and_noise_take_the_place_of_the_prompt_and_the_seed(packdot, flux, tmp_path):
    random = np.random.default_rng(0)
    given = {"context": (9, CONTEXT_WIDTH), "noise": (128, ROWS, COLS)}
    given = {name: random.standard_normal(shape, np.float32) for name, shape in given.items()}
    flags = []
    for name, array in given.items():
        np.save(tmp_path / name, array)
        flags += [f"--{name}", tmp_path / f"{name}.npy"]
    packdot("image", flux.folder, *flags, "-o", tmp_path / "command.png")
    parts = {"vae": flux.folder / "vae", "text_encoder": False}
    pipeline = pd.ImagePipeline(flux.folder / "transformer", **parts, device="cpu")
    picture = pipeline.generate(**given, width=16 * COLS, height=16 * ROWS)
    np.testing.assert_array_equal(picture, Image.open(tmp_path / "command.png"))
    with pytest.raises(ValueError, match="noise must have the shape"):
        pipeline.generate(**given)
    with pytest.raises(ValueError, match="so vae is needed"):
        pd.ImagePipeline(flux.folder / "transformer")
