"""Language models on the page and through the module."""

import json
import re
import struct

import numpy as np
import pytest
from serving import ANSWER, FUNCTION, write_scripted_folder
from test_tokenizers import train
from tiny_adapter import write_adapter

PROMPT = "Why is the sky blue? Précisément, 夜."
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'


def test_a_conversation_gets_the_answers_of_the_cpu(chat, write_model, answer_of, packdot):
    folder = write_model(shards=2)
    chat.load(folder=folder)
    loading = [line for line in chat.statuses() if line.startswith("Loading the model")]
    assert len(set(loading)) > 3
    assert re.search(r": (.+) of \1$", loading[-1])

    chat.run(prompt=PROMPT, temperature=0, maxTokens=16)
    first = answer_of(folder, PROMPT, 16)
    assert len(set(first)) > 8
    assert chat.texts("li") == [PROMPT, first]
    assert chat.statuses().count("Answering") > 8, "it came in pieces"
    assert re.search(r"Answer: 16 tokens, [\d.]+ tokens/s", chat.text(".status"))

    chat.run(prompt="And at night?")
    turns = [("user", PROMPT), ("assistant", first), ("user", "And at night?")]
    messages = json.dumps([{"role": role, "content": text} for role, text in turns])
    whole = packdot("tokenize", folder, "--render", "-p", messages, encoding=None).stdout
    options = ["--raw", "-f", "-", "-n", 16, "--temp", 0, "--device", "cpu"]
    second = packdot("run", folder, *options, input=whole, encoding=None).stdout.decode()
    assert chat.texts("li")[3] + "\n" == second
    assert "cached" in chat.text(".status")

    chat.find("[name=clear]").click()
    chat.start(".run", prompt=PROMPT, maxTokens=400)
    chat.wait(lambda: first in chat.text(".assistant"))
    chat.find(".stop").click()
    assert chat.finish() == ""
    assert chat.text(".status").endswith("cancelled")
    assert chat.text(".assistant").startswith(first)


def test_a_quantised_file(chat, write_model, answer_of, packdot, tmp_path):
    packdot("quantize", write_model(), tmp_path / "q4.gguf", "--type", "q4_0")
    chat.load(files=tmp_path / "q4.gguf")
    chat.run(prompt=PROMPT, temperature=0, maxTokens=16)
    assert chat.text(".assistant") == answer_of(tmp_path / "q4.gguf", PROMPT, 16)


def test_an_adapter(chat, write_model, weights, answer_of, tmp_path):
    folder = write_model()
    merged = write_adapter(tmp_path / "adapter", weights)
    chat.load(folder=folder, adapter="\n".join(map(str, (tmp_path / "adapter").iterdir())))
    chat.run(prompt=PROMPT, temperature=0, maxTokens=6)
    assert chat.text(".assistant") != answer_of(folder, PROMPT, 6)
    weights.update(merged)
    assert chat.text(".assistant") == answer_of(write_model(), PROMPT, 6)


def test_markup_stays_text(quick_chat, write_model, weights, need, packdot, tmp_path):
    tokenizer = train(need, "qwen2")
    tokenizer.add_tokens([MARKUP])
    # With layers that add nothing, every token is followed by the same one.
    for name, array in weights.items():
        array[:] = "norm" in name or "embed" in name
    weights["lm_head.weight"][tokenizer.token_to_id(MARKUP)] = 1
    path = tmp_path / "named.gguf"
    packdot("quantize", write_model(tokenizer), path, "--type", "f16")
    # A key and a value go before the others, in 128 bytes so that the tensors stay aligned.
    name = MARKUP.ljust(96).encode()
    entry = struct.pack("<Q12sIQ96s", 12, b"general.name", 8, len(name), name)
    plain = path.read_bytes()
    (keys,) = struct.unpack_from("<Q", plain, 16)
    path.write_bytes(plain[:16] + struct.pack("<Q", keys + 1) + entry + plain[24:])

    quick_chat.load(files=path)
    quick_chat.run(prompt=MARKUP, temperature=0, maxTokens=2)
    assert quick_chat.text(".model").startswith(MARKUP)
    assert quick_chat.texts("li") == [MARKUP, MARKUP * 2]
    assert quick_chat.texts(":is(img, b)") == []

    broken = tmp_path / "<b>broken<img src=x>.gguf"
    broken.write_bytes(b"no model")
    assert f"{broken.name}: not a GGUF file" in quick_chat.attempt(".load", files=broken)
    assert quick_chat.texts(":is(img, b)") == []


def test_broken_files_are_named_and_the_page_goes_on(quick_chat, write_model, packdot, tmp_path):
    assert "Pick a file" in quick_chat.attempt(".load")
    whole, cut = tmp_path / "whole.gguf", tmp_path / "cut.gguf"
    packdot("quantize", write_model(), whole, "--type", "f16")
    for contents, cause in [(whole.read_bytes()[:-1000], "truncated"), (b"", "is empty")]:
        cut.write_bytes(contents)
        assert re.search(f"cut.gguf.*{cause}", quick_chat.attempt(".load", files=cut))
        assert not quick_chat.find("[name=prompt]").is_enabled()

    quick_chat.load(files=whole, context=32)
    assert "no room in the context of 32" in quick_chat.attempt(".run", prompt=PROMPT * 3)
    assert quick_chat.texts("li") == []
    quick_chat.run(prompt="Hi", temperature=0)
    assert "context full" in quick_chat.text(".status")


def test_a_file_larger_than_any_heap(chat, write_model, weights, answer_of):
    """Its weights follow 5 GiB that no model reads, and outweigh the heap that loads them."""
    random = np.random.default_rng(2)
    layers, ffn_width = 16, 16384
    for name, array in list(weights.items()):
        if ".layers.0." not in name:
            continue
        shape = [ffn_width if size == 256 else size for size in array.shape]
        for layer in range(layers):
            values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
            weights[name.replace(".0.", f".{layer}.")] = values
    config = {"num_hidden_layers": layers, "intermediate_size": ffn_width}
    folder = write_model(template="{{ messages[0].content }}", **config)

    path, hole = folder / "model.safetensors", 5 << 30
    plain = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", plain)[0]
    header = json.loads(plain[8:start])
    for name in weights:
        header[name]["data_offsets"] = [hole + at for at in header[name]["data_offsets"]]
    header["x.rotary_emb.inv_freq"] = {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(hole, 1)
        file.write(plain[start:])

    chat.fill(folder=folder)
    info, answer = chat.script(
        """const model = await packdot.LanguageModel.load(files);
        const options = { temperature: 0, maxTokens: 3 };
        return [model.info, await model.chat([{ role: "user", content: "a" }], options)];"""
    )
    assert info["heapBytes"] < info["weightBytes"] / 2
    assert (info["experts"], info["chosenExperts"], info["slidingWindow"]) == (0, 0, 0)
    assert answer["text"] == answer_of(folder, "a", 3)


def test_calls_wait_for_each_other_and_end_with_the_model(quick_chat, write_model):
    quick_chat.fill(folder=write_model())
    results = quick_chat.script(
        """const model = await packdot.LanguageModel.load(files, { device: "reference" });
        const ask = (options) =>
          model.chat([{ role: "user", content: "Hi" }], { maxTokens: 8, seed: 1, ...options })
            .then(({ text }) => text, ({ message }) => message);
        const calls = [{}, { topP: "all" }, { seed: 2 }, { signal: AbortSignal.abort() }, {}];
        const results = await Promise.all(calls.map(ask));
        const unfinished = ask();
        model.close();
        const stopped = packdot.LanguageModel.load(files, { signal: AbortSignal.abort("no") });
        return [...results, await unfinished, await stopped.catch(String)];"""
    )
    first, refused, other, cancelled, again, closed, stopped = results
    assert first == again != other
    assert refused == "topP must be a number"
    assert (cancelled, closed, stopped) == ("", "the model is closed", "no")


def test_an_empty_list_of_files_is_refused(quick_chat):
    load = 'packdot.LanguageModel.load([], { device: "reference" })'
    assert "the list of its files is empty" in quick_chat.script(f"return {load}.catch(String);")


def test_drafts_spare_passes(quick_chat, write_model):
    quick_chat.fill(folder=write_model())
    plain, drafted, refused = quick_chat.script(
        """const ask = async (draft) => {
          const model = await packdot.LanguageModel.load(files, { device: "reference", draft });
          const options = { maxTokens: 40, logitBias: [{ token: 70, bias: 1000 }] };
          const answer = model.chat([{ role: "user", content: "Hi" }], options);
          return answer.finally(() => model.close());
        };
        return [await ask("none"), await ask(), await ask("eagle").catch(String)];"""
    )
    assert drafted["tokens"] == plain["tokens"] == [70] * 40
    assert plain["draftedTokens"] == 0
    assert drafted["acceptedTokens"] == drafted["draftedTokens"] > 20
    assert "not 'eagle'" in refused


@pytest.mark.parametrize(
    ("mock", "message"),
    [
        (
            """const create = GPUDevice.prototype.createComputePipelineAsync;
            GPUDevice.prototype.createComputePipelineAsync = function (descriptor) {
              this.destroy();
              return create.call(this, descriptor);
            };""",
            "the device was lost",
        ),
        (
            """const pop = GPUDevice.prototype.popErrorScope;
            GPUDevice.prototype.popErrorScope = function () {
              return pop.call(this).then(() => new GPUOutOfMemoryError("mock"));
            };""",
            "out of memory",
        ),
    ],
    ids=["lost", "full"],
)
def test_a_failing_gpu_is_reported(chat, server, write_model, mock, message):
    server.mock = mock
    error = chat.attempt(".load", folder=write_model()) or chat.attempt(".run", prompt="Hi")
    assert message in error


def test_the_module_runs_a_tool_loop(quick_chat, tmp_path):
    quick_chat.load(folder=write_scripted_folder(tmp_path / "scripted"))
    first, second, biased = quick_chat.script(
        """const model = await packdot.LanguageModel.load(files, { device: "reference" });
        const tools = [arguments[0]], messages = [{ role: "user", content: "Weather?" }];
        const first = await model.chat(messages, { tools });
        const logitBias = [{ token: 66, bias: 999 }];
        const biased = await model.chat(messages, { maxTokens: 2, logitBias });
        messages.push({ role: "assistant", content: first.text, tool_calls: first.toolCalls });
        messages.push({ role: "tool", content: "sun", tool_call_id: first.toolCalls[0].id });
        return [first, await model.chat(messages, { tools }), biased];""",
        FUNCTION,
    )
    assert (first["text"], first["reasoning"]) == ("", "I should look.")
    assert json.loads(first["toolCalls"][0]["function"]["arguments"]) == {"city": "Köln"}
    assert (second["text"], biased["text"]) == (ANSWER, "BB")
