"""`packdot eval` on a real model, against transformers."""

import json
import math
from pathlib import Path

import pytest

TEXT = Path(__file__).parents[2] / "LICENSE"
CONTEXT, CHUNKS = 256, 3


def evaluate(packdot, model, *options):
    sizes = ["-c", CONTEXT, "--chunks", CHUNKS]
    return json.loads(packdot("eval", model, "-f", TEXT, *sizes, "--json", *options).stdout)


def test_perplexity_equals_that_of_transformers(packdot, need, real_model):
    torch, transformers = need("torch"), need("transformers")
    # AutoTokenizer in transformers 5 drops this model's splitting of digits; its file has it.
    tokenizer = need("tokenizers").Tokenizer.from_file(str(real_model / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model).float()
    ids = tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids[: CONTEXT * CHUNKS]
    chunks = torch.tensor(ids).view(CHUNKS, CONTEXT)
    with torch.no_grad():
        logits = model(chunks).logits[:, CONTEXT // 2 : -1]
    targets = chunks[:, CONTEXT // 2 + 1 :]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    figures = evaluate(packdot, real_model)
    assert figures["perplexity"] == pytest.approx(math.exp(loss), rel=0.005)
    assert figures["scored_tokens"] == targets.numel()
    assert figures["kv_bytes_per_token"] == 30 * 2 * 3 * 64 * 2
    assert "kl_divergence" not in figures


def test_a_reference_shows_what_quantising_costs(packdot, real_model):
    def compared(kind):
        text = TEXT.read_text(encoding="utf-8")[:1000]
        options = ["-f", "-", "--type", kind, "--reference", real_model, "--json"]
        result = packdot("eval", real_model, *options, input=text)
        assert "one short chunk" in result.stderr
        return json.loads(result.stdout)

    fine, coarse = compared("q8_0"), compared("q4_0")
    assert fine["reference_perplexity"] == coarse["reference_perplexity"]
    assert 0 < fine["kl_divergence"] < 0.01 < coarse["kl_divergence"]
    assert 0.5 < coarse["top1_agreement"] < fine["top1_agreement"] <= 1


def test_refusals(packdot, real_model, tmp_path):
    def refusal(*options, **keywords):
        return packdot.refusal("eval", real_model, *options, **keywords)

    assert "too little text" in refusal("-f", "-", input="a")
    assert "absent.txt" in refusal("-f", tmp_path / "absent.txt")
    assert "--context" in refusal("-f", TEXT, "-c", 1, status=2)
    assert "requires --reference" in refusal("-f", TEXT, "--reference-device", "cpu", status=2)
