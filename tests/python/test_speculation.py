"""Speculative decoding in the command, and MTP heads against one made of transformers' layers."""

import copy
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_families import convert
from test_logits import MODELS, save_model
from tiny_chat import START, VOCABULARY, edit_json, tokenizer_files, write_chat_folder

PROMPT, LETTERS, TOKENS = "A prompt.", b"abc", 100
ATTENDING = 2


def counts_of(result):
    """How many drafts were accepted, and how many verified."""
    found = re.search(r"drafts: (\d+) of (\d+) accepted", result.stderr)
    return (int(found[1]), int(found[2])) if found else (0, 0)


class WithHead:
    """A random hybrid with a random MTP head. Both favour three letters, and so often agree."""

    def __init__(self, packdot, need, folder, name):
        self.packdot, self.torch, self.folder = packdot, need("torch"), folder
        architecture, _, _, settings = MODELS[name]
        settings = settings | {"vocab_size": VOCABULARY, "mtp_num_hidden_layers": 1}
        settings.pop("norm_topk_prob", None)  # which llama.cpp's converter would drop
        save_model(need, folder, architecture, "float32", False, settings)
        self.model = need("transformers").AutoModelForCausalLM.from_pretrained(folder)
        self.model.requires_grad_(False)
        head = self.model.lm_head.weight
        head[[token for token in range(VOCABULARY) if token not in list(LETTERS)]] = 0
        head[LETTERS[-1]] = -head[list(LETTERS[:-1])].sum(0)  # so one of them is above 0
        self.model.mtp = self.mtp = self.random_head()
        self.model.save_pretrained(folder)
        for file, value in tokenizer_files().items():
            (folder / file).write_text(json.dumps(value))

    def random_head(self):
        nn, text = self.torch.nn, self.model.model
        mtp = nn.Module()
        mtp.layers = nn.ModuleList([copy.deepcopy(text.layers[ATTENDING])])
        mtp.fc = nn.Linear(2 * text.config.hidden_size, text.config.hidden_size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(mtp, name, copy.deepcopy(text.norm))
        for parameter in mtp.requires_grad_(False).parameters():
            parameter.normal_(0, 0.1 if parameter.ndim > 1 else 0.3)
        return mtp

    def head_output(self, tokens, before):
        """For the last token. Each has the hidden state that came before it."""
        torch, mtp, text = self.torch, self.mtp, self.model.model
        embedded = mtp.pre_fc_norm_embedding(text.embed_tokens(torch.tensor(tokens)))
        x = mtp.fc(torch.cat([embedded, mtp.pre_fc_norm_hidden(before)], -1))[None]
        positions = torch.arange(len(tokens))[None]
        if hasattr(text.rotary_emb, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)[None, None]
        turns = text.rotary_emb(x, positions)
        return mtp.norm(mtp.layers[0](x, position_embeddings=turns, attention_mask=mask))[0, -1:]

    def expected_counts(self, answer, length):
        torch = self.torch
        tokens = [START, *(PROMPT + answer).encode()]
        hidden = self.model.model(torch.tensor([tokens])).last_hidden_state[0]
        hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
        known, accepted, drafted = len(tokens) - TOKENS + 1, 0, 0
        while known < len(tokens):
            before, count = hidden[:known], min(length, len(tokens) - known - 1)
            drafted += count
            for _ in range(count):
                output = self.head_output(tokens[:known], before)
                if self.model.lm_head(output).argmax() != tokens[known]:
                    break
                before, known, accepted = torch.cat([before, output]), known + 1, accepted + 1
            known += 1
        return accepted, drafted

    def run(self, model, *options, **settings):
        letters = ("--regex", f"[{LETTERS.decode()}]{{{2 * TOKENS}}}", "-n", TOKENS, "--temp", 2)
        usual = ("--raw", "-p", PROMPT, "--seed", 1, "--device", "reference")
        return self.packdot("run", model, *usual, *letters, *options, **settings)


@pytest.fixture(scope="module", params=["qwen35", "qwen35moe", "qwen3next"])
def with_head(packdot, need, tmp_path_factory, request):
    return WithHead(packdot, need, tmp_path_factory.mktemp("mtp") / "model", request.param)


def test_the_head_drafts_what_an_independent_one_does(packdot, with_head, tmp_path):
    answer = with_head.run(with_head.folder, "--draft", "none").stdout
    packdot("quantize", with_head.folder, tmp_path / "m.gguf", "--type", "f32")
    for model, length in ((with_head.folder, 1), (tmp_path / "m.gguf", 3)):
        result = with_head.run(model, "--draft", "mtp", "--draft-tokens", length)
        assert result.stdout == answer
        assert counts_of(result) == with_head.expected_counts(answer.strip(), length)
        assert counts_of(result)[0] > 10


def test_the_head_is_stored_as_llama_cpp_stores_it(packdot, with_head, llama_cpp_source, tmp_path):
    folder = shutil.copytree(
        with_head.folder, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*")
    )
    theirs = convert(llama_cpp_source, folder, tmp_path / "theirs.gguf")
    options = ("--draft", "mtp", "--draft-tokens", 2, "--tokenizer", with_head.folder)
    results = [with_head.run(model, *options) for model in (theirs, with_head.folder)]
    assert results[0].stdout == results[1].stdout
    assert counts_of(results[0]) == counts_of(results[1])


def test_a_model_runs_without_a_head_that_is_broken(packdot, need, with_head, tmp_path):
    files = need("safetensors.numpy")
    folder = shutil.copytree(with_head.folder, tmp_path / "m")
    weights = files.load_file(folder / "model.safetensors")
    del weights["mtp.norm.weight"]
    files.save_file(weights, folder / "model.safetensors")
    assert "MTP head is left out: tensor mtp.norm.weight is missing" in with_head.run(folder).stderr
    assert "has no MTP head" in with_head.run(folder, "--draft", "mtp", status=1).stderr


def test_drafts_that_cannot_be_had_are_refused(packdot, tmp_path):
    model, other = (write_chat_folder(tmp_path / name) for name in ("model", "other"))
    vocabulary = tokenizer_files()["tokenizer.json"]["model"]
    vocabulary["vocab"] |= {"a": ord("b"), "b": ord("a")}
    edit_json(other / "tokenizer.json", model=vocabulary)

    def refusal(*options, **settings):
        return packdot.refusal("run", model, "-p", "Hi", *options, **settings)

    assert "its token 97 is 'b', not 'a'" in refusal("--draft", other)
    assert "auto, none, ngram, mtp or a model" in refusal("--draft", "ngrams")
    assert "MTP head" in refusal("--draft", "mtp")
    assert "--draft-tokens" in refusal("--draft-tokens", 16, status=2)


def test_the_benchmark_copies_a_text_in_few_passes(packdot, real_model):
    script = Path(__file__).parents[2] / "bench/speculation.py"
    options = ["--packdot", packdot.path, "--tasks", "copy", "-n", "40", "-r", "1"]
    table = subprocess.check_output([sys.executable, script, real_model, *options], text=True)
    task, _, _, _, accepted, same = table.splitlines()[2].strip("| ").split(" | ")
    assert (task, same) == ("copy", "yes")
    assert int(accepted.split()[0]) > 25
