"""Every endpoint through the makers' own clients, against transformers."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

MODEL = "org/small"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
# The cache holds keys and values as f16.
CLOSE = 0.02


@pytest.fixture(scope="module")
def oracle(need, real_model):
    torch, transformers = need("torch"), need("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def greedy(oracle):
    model, tokenizer = oracle
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    count = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=6)[0, count:]
    return tokenizer.decode(tokens), count


def test_chat_completions(real, openai_for, greedy):
    ask = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 6}
    client = openai_for(real)
    whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=3)
    choice = whole.choices[0]
    assert (choice.message.content, whole.usage.prompt_tokens) == greedy
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 6)
    assert "".join(each.token for each in choice.logprobs.content) == greedy[0]
    assert all(each.logprob == each.top_logprobs[0].logprob for each in choice.logprobs.content)

    *chunks, last = client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == greedy[0]
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "length"
    assert last.usage == whole.usage

    stopped = client.chat.completions.create(**ask, stop=["ital o"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (
        greedy[0].split("ital o")[0],
        "stop",
    )


def test_choices_differ_and_seeds_repeat(real, openai_for):
    def texts(seed):
        result = openai_for(real).completions.create(
            model=MODEL, prompt=["Once", "A"], n=3, seed=seed, max_tokens=8
        )
        assert [choice.index for choice in result.choices] == list(range(6))
        return [choice.text for choice in result.choices]

    first = texts(1)
    assert len(set(first)) == 6
    assert first == texts(1) != texts(9)


def test_a_second_turn_finds_the_first_in_the_cache(real, openai_for):
    messages = [{"role": "user", "content": "one two three " * 40}]
    for cached in (0, 128):
        result = openai_for(real).chat.completions.create(
            model=MODEL, messages=messages, max_tokens=1
        )
        assert result.usage.prompt_tokens_details.cached_tokens == cached
        messages += [result.choices[0].message, {"role": "user", "content": "More"}]


def test_echo_scores_a_prompt(real, openai_for, oracle, need):
    model, tokenizer = oracle
    text = "Crème brûlée is a dessert 🙂"
    ids = tokenizer(text)["input_ids"]
    expected = (
        model(need("torch").tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    )
    for prompt in (text, ids):
        choice = (
            openai_for(real)
            .completions.create(model=MODEL, prompt=prompt, echo=True, logprobs=2, max_tokens=0)
            .choices[0]
        )
        assert choice.text == text
        assert choice.logprobs.token_logprobs[0] is None
        np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected, atol=CLOSE)
        assert text[choice.logprobs.text_offset[choice.logprobs.tokens.index(" is")] :].startswith(
            " is"
        )
    assert real.post("/tokenize", prompt=text)["tokens"] == ids


def test_constraints_hold_whatever_is_drawn(real, openai_for):
    def answers(**settings):
        result = openai_for(real).chat.completions.create(
            model=MODEL, messages=QUESTION, n=4, temperature=1.5, seed=1, max_tokens=200, **settings
        )
        return [choice.message for choice in result.choices]

    def is_person(text):
        value = json.loads(text)
        return (
            list(value) == ["name", "age"] and len(value["name"]) <= 12 and 1 <= value["age"] <= 99
        )

    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    assert all(is_person(each.content) for each in answers(response_format=schema))
    for each in answers(response_format={"type": "regex", "pattern": r"\d{3}-[éß]{2}"}):
        assert re.fullmatch(r"\d{3}-[éß]{2}", each.content)
    # This template has no place for tools.
    tools = [{"type": "function", "function": {"name": n, "parameters": PERSON}} for n in "ab"]
    for each in answers(tools=tools, tool_choice={"type": "function", "function": {"name": "b"}}):
        (call,) = each.tool_calls
        assert (each.content, call.function.name) == (None, "b")
        assert is_person(call.function.arguments)


def test_responses(real, openai_for, greedy):
    ask = {
        "model": MODEL,
        "input": QUESTION[0]["content"],
        "temperature": 0,
        "max_output_tokens": 6,
    }
    whole = openai_for(real).responses.create(**ask)
    assert (whole.output_text, whole.usage.input_tokens) == greedy
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    events = list(openai_for(real).responses.create(**ask, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == greedy[0]
    assert events[-1].response.output_text == greedy[0]


def test_messages(real, anthropic_for, greedy):
    client = anthropic_for(real)
    ask = {"model": MODEL, "messages": QUESTION, "max_tokens": 6, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**ask)
    assert (whole.content[0].text, whole.usage.input_tokens) == greedy
    assert client.messages.count_tokens(model=MODEL, messages=QUESTION).input_tokens == greedy[1]
    with client.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == greedy[0]
        assert stream.get_final_message().stop_reason == whole.stop_reason == "max_tokens"
    stopped = client.messages.create(**ask, stop_sequences=["zzz", " of"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " of")
    begun = [*QUESTION, {"role": "assistant", "content": "The capital"}]
    assert (
        client.messages.create(**ask | {"messages": begun}).content[0].text.startswith(" of France")
    )


def test_embeddings(real, openai_for, oracle, need):
    model, tokenizer = oracle
    texts = ["A cat.", "The quick brown fox jumps."]
    states = [
        model.model(need("torch").tensor([tokenizer(t)["input_ids"]])).last_hidden_state[0].numpy()
        for t in texts
    ]
    for settings, pool in [
        ({}, lambda rows: rows[-1]),
        (
            {"extra_body": {"pooling": "mean"}, "encoding_format": "float"},
            lambda rows: rows.mean(0),
        ),
        ({"dimensions": 32}, lambda rows: rows[-1, :32]),
    ]:
        result = openai_for(real).embeddings.create(model=MODEL, input=texts, **settings)
        for got, rows in zip(result.data, states, strict=True):
            np.testing.assert_allclose(
                got.embedding, pool(rows) / np.linalg.norm(pool(rows)), atol=2e-3
            )


def test_models_and_errors(real, openai_for, anthropic_for, need):
    openai, anthropic = need("openai"), need("anthropic")
    for client in (openai_for(real), anthropic_for(real)):
        assert (
            [each.id for each in client.models.list()]
            == [client.models.retrieve(MODEL).id]
            == [MODEL]
        )
    with pytest.raises(openai.NotFoundError) as caught:
        openai_for(real).chat.completions.create(model="other", messages=QUESTION)
    assert caught.value.code == "model_not_found"
    long = [{"role": "user", "content": "a b " * 9000}]
    with pytest.raises(openai.BadRequestError) as caught:
        openai_for(real).chat.completions.create(model=MODEL, messages=long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        anthropic_for(real).messages.create(model=MODEL, messages=long, max_tokens=1)
    assert caught.value.body["type"] == "error"


def test_lm_eval_scores_as_transformers_does(real, real_model, need, tmp_path):
    need("lm_eval")
    rows = [
        {"q": "The capital of France is", "choices": ["Paris", "a kind of cheese"], "answer": 0},
        {"q": "Two plus two equals", "choices": ["seven", "four"], "answer": 1},
        {"q": "<|im_start|>assistant\nThat is", "choices": ["all.", "ünusual"], "answer": 0},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def scores(kind, settings):
        command = [sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", settings]
        command += ["--tasks", tmp_path / "local.yaml", "--batch_size", "3", "--device", "cpu"]
        command += ["--log_samples", "--output_path", tmp_path / kind]
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            check=False,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
        assert result.returncode == 0, result.stderr
        (samples,) = (tmp_path / kind).rglob("samples_*.jsonl")
        return [
            pair
            for line in samples.read_text().splitlines()
            for pair in json.loads(line)["filtered_resps"]
        ]

    ours = scores(
        "local-completions",
        f"model={MODEL},base_url={real.url}/v1/completions,tokenizer={real_model}",
    )
    theirs = scores("hf", f"pretrained={real_model},dtype=float32")
    assert len(ours) == 6
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    np.testing.assert_allclose(
        [float(p) for p, _ in ours], [float(p) for p, _ in theirs], atol=CLOSE
    )


def test_metrics_parse(real, need):
    real.post("/v1/completions", prompt="Hi", max_tokens=3, ignore_eos=True)
    families = need("prometheus_client.parser").text_string_to_metric_families(
        real.ask("/metrics")[1]
    )
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["packdot_time_to_first_token_seconds_count"] >= 1
    assert values["packdot_http_responses_total"] >= 1
    assert values["packdot_cache_bytes"] > 0
