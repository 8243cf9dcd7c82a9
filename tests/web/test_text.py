"""The browser's Unicode tables and number parser stand in for libraries of the native build."""

import json

import pytest
from test_tokenizers import ids, texts, train

# Where JavaScript's strings and expressions differ from PCRE2's.
EDGES = [
    "<think>\ufeffa \ufeff\ufeff b\x85\x85 c\u180e\u180e d\u2028\u2029 e",
    "it'\u017ft I'LLx he'Dx a'Tt \u212a",
    "\U0001d400\U0001d401 \U0001d7d8\U0001d7d9\U0001d7da\U0001d7db'\U0001f642\x00z",
    "\U0001d160 \u0958 \ufb2c \uac00\u11a7 \u0344",
]


@pytest.mark.parametrize("style", ["qwen2", "llama3", "gpt2", "first", "gpt-4o", "gemma4"])
def test_tokens_are_the_native_ones(chat, write_model, need, packdot, style):
    folder = write_model(train(need, style))
    chat.fill(folder=folder)
    samples = [*texts(), *EDGES]
    ours = chat.script(
        """const model = await packdot.LanguageModel.load(files, { device: "reference" });
        return Promise.all(JSON.parse(arguments[0]).map((text) => model.tokenize(text)));""",
        json.dumps([*samples, "a\ud83db"]),
    )
    for text, tokens in zip([*samples, "a\ufffdb"], ours, strict=True):
        assert tokens == ids(packdot, folder, text, "--no-control"), text


def test_templates_render_as_natively(chat, write_model, packdot):
    numbers = ["1.5", "-2e3", ".5", "+1", "0x10", "1e999", "inf", "1 2", ""]
    template = (
        "{% set text = messages[0].content %}"
        "{{ raise_exception([text.upper(), text.lower(), text.title(), 0.1, 2.5e-3, "
        + ", ".join(f"'{number}'|float(7)" for number in numbers)
        + "]|string) }}"
    )
    messages = [{"role": "user", "content": "éÉ straße ǆ ςΣ жЖ \U00010428 \u200b\xa0\u0378"}]
    folder = write_model(template=template)
    chat.fill(folder=folder)
    ours = chat.script(
        """const model = await packdot.LanguageModel.load(files, { device: "reference" });
        return model.chat(arguments[0]).catch(({ message }) => message);""",
        messages,
    )
    assert "-2000.0" in ours
    assert packdot.refusal("tokenize", folder, "--chat", "-p", json.dumps(messages)).endswith(ours)
