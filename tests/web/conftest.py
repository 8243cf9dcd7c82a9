"""The page in headless Chromium, against the command. `make test-web` runs these."""

import functools
import json
import threading

import numpy as np
import pytest
from browser import Panel, Site, start_chromium
from test_tokenizers import VOCABULARY, train
from tiny_folder import random_weights, write_folder

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="session")
def server():
    with Site() as site:
        threading.Thread(target=site.serve_forever).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="session")
def chromium():
    with start_chromium("--enable-unsafe-webgpu") as driver:
        yield driver


@pytest.fixture
def open_page(chromium, server):
    server.mock = ""
    return functools.partial(Panel, chromium, server.url)


@pytest.fixture
def chat(open_page):
    return open_page("chat")


@pytest.fixture
def quick_chat(open_page):
    """For what no kernel bears on: a software GPU takes many seconds to compile them."""
    return open_page("chat", "reference")


@pytest.fixture
def weights():
    """Small enough that attention is not all on one token, so the whole prompt matters."""
    weights = random_weights()
    random = np.random.default_rng(1)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = random.standard_normal((VOCABULARY, 64), np.float32)
    return {name: array / 6 if array.ndim == 2 else array for name, array in weights.items()}


@pytest.fixture
def write_model(need, tmp_path, weights):
    """Writes the folder of a chat model with `weights`."""

    def write(tokenizer=None, template=TEMPLATE, **config):
        folder = write_folder(tmp_path / "tiny", weights, vocab_size=VOCABULARY, **config)
        (tokenizer or train(need, "qwen2")).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        return folder

    return write


@pytest.fixture
def answer_of(packdot):
    """The command's answer, as the page should show it."""

    def answer(model, prompt, tokens):
        options = ["-p", prompt, "-n", tokens, "--temp", 0, "--device", "cpu"]
        return packdot("run", model, *options, encoding=None).stdout.decode().removesuffix("\n")

    return answer
