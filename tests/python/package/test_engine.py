import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving import ANSWER, FUNCTION, write_scripted_folder
from tiny_chat import THOUGHT, edit_json, write_chat_folder

import packdot as pd

PROMPTS = ["a" * count for count in range(1, 13)]
SETTINGS = {"max_tokens": 200, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_folder(tmp_path_factory.mktemp("chat"), max_position_embeddings=2**18)


@pytest.fixture
def engine(folder):
    with pd.Engine(folder, device=pd.Device("cpu", threads=1), sequences=8) as engine:
        yield engine


@pytest.fixture(scope="module")
def model(folder):
    return pd.LanguageModel(folder, device="cpu")


def in_threads(engine):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(lambda each: engine.submit(each, **SETTINGS).result(), PROMPTS))


def in_tasks(engine):
    async def all_of_them():
        return await asyncio.gather(*(engine.submit(each, **SETTINGS) for each in PROMPTS))

    return asyncio.run(all_of_them())


@pytest.mark.parametrize(
    "way", [lambda engine: engine.generate(PROMPTS, **SETTINGS), in_threads, in_tasks]
)
def test_lists_threads_and_tasks_share_batches(engine, model, way):
    responses = way(engine)
    for prompt, response in zip(PROMPTS, responses, strict=True):
        assert response.tokens[:20] == model.generate(prompt, max_tokens=20, temperature=0).tokens
        assert (response.reasoning, len(response.text), response.reason) == (
            "?",
            197,
            "token limit",
        )
    assert engine.status.passes < 200 * len(PROMPTS) / 2


def test_parts_add_up_to_the_whole(engine):
    async def parts(reply):
        return [part async for part in reply]

    for collect in (list, lambda reply: asyncio.run(parts(reply))):
        reply = engine.submit("Hi", logprobs=2, **SETTINGS)
        assert "".join(part.text for part in collect(reply)) == reply.result().text
        assert [
            each.alternatives[0][0] for each in reply.result().logprobs
        ] == reply.result().tokens


def test_cancelling_a_task_or_closing_ends_a_request(engine):
    reply = engine.submit("Hi")

    async def impatient():
        await asyncio.wait_for(reply, 0.01)

    with pytest.raises(TimeoutError):
        asyncio.run(impatient())
    assert reply.result().reason == "cancelled"
    other = engine.submit("Hi")
    engine.close()
    assert other.result().reason == "cancelled"
    with pytest.raises(pd.Error, match="closed"):
        engine.submit("Hi")


def test_scores_are_those_of_the_logits(engine, model):
    tokens = engine.tokenizer.encode("abcdefg", start=True)
    logits = model.logits(tokens)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    likeliest = [int(logits[-1].argmax())]
    first, second, empty = engine.score([("abcd", "efg"), (tokens, likeliest), ("a", "")])
    assert first.logprob == pytest.approx(logprobs[range(4, 7), tokens[5:]].sum(), abs=0.01)
    assert (first.is_greedy, second.is_greedy, empty.logprob) == (False, True, 0)


def test_constraints_hold_in_both_kinds_of_model(packdot, folder, engine, model, tmp_path):
    form = {"type": "regex", "pattern": r"[0-9]{4}x"}
    (tmp_path / "schema").write_bytes(b'\xef\xbb\xbf{\r\n"enum": [[1, 2]]}\r\n')
    (tmp_path / "grammar").write_bytes(b'root ::= digit "x"\r\ndigit ::= [0-9]{4}\r\n')
    for text in (
        engine.submit("Hi", response_format=form).result().text,
        model.generate("Hi", response_format=form).text,
        packdot("run", folder, "-p", "Hi", "--regex", form["pattern"]).stdout,
        packdot("run", folder, "-p", "Hi", "--grammar", tmp_path / "grammar").stdout,
    ):
        assert re.fullmatch(form["pattern"], text.strip())
    assert json.loads(
        packdot("run", folder, "-p", "Hi", "--json-schema", tmp_path / "schema").stdout
    ) == [1, 2]
    assert (
        model.generate("Hi", max_tokens=3, allowed_tokens=b"01", logit_bias={48: 99}).text == "000"
    )


def test_a_tool_loop(tmp_path):
    engine = pd.Engine(write_scripted_folder(tmp_path / "scripted"))
    messages = [{"role": "user", "content": "Weather?"}]
    first = engine.submit(messages, tools=[FUNCTION]).result()
    (call,) = first.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Köln"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "sun"}]
    assert [each.text for each in engine.generate([messages] * 2, tools=iter([FUNCTION]))] == [
        ANSWER
    ] * 2


def test_a_folder_saved_as_qwen3_embedding_is(need, tmp_path):
    """It has no head and no prefix to its names, and appends another token than its end token."""
    torch, transformers = need("torch"), need("transformers")
    folder = write_chat_folder(tmp_path / "embedder")
    (folder / "model.safetensors").unlink()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config = transformers.Qwen3Config(
        vocab_size=THOUGHT + 1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
        **sizes,
    )
    oracle = transformers.Qwen3Model(config).requires_grad_(False)
    oracle.save_pretrained(folder)
    pause = {"id": "<|pause|>", "ids": [260], "tokens": ["<|pause|>"]}
    single = [
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "<|pause|>", "type_id": 0}},
    ]
    processor = {
        "type": "TemplateProcessing",
        "single": single,
        "special_tokens": {"<|pause|>": pause},
    }
    edit_json(folder / "tokenizer.json", post_processor=processor)
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)

    states = oracle(torch.tensor([[*b"Some text", 260]])).last_hidden_state[0].numpy()
    engine = pd.Engine(folder, device="cpu")
    for pooling, expected in [(None, states[-1]), ("mean", states.mean(0))]:
        (got,) = engine.embed(["Some text"], pooling=pooling)
        np.testing.assert_allclose(got, expected / np.linalg.norm(expected), atol=1e-3)
    for answer in (lambda: engine.submit("Hi"), lambda: pd.LanguageModel(folder)):
        with pytest.raises(pd.Error, match="only embeddings"):
            answer()
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling/config.json", pooling_mode_mean_tokens=True)
    np.testing.assert_allclose(
        pd.Engine(folder, device="cpu").embed(["Some text"])[0], got, atol=1e-3
    )


def test_mistakes_are_named(engine, folder):
    with pytest.raises(TypeError, match="a list of them"):
        engine.generate("Hi")
    with pytest.raises(TypeError, match="no option max_token"):
        engine.submit("Hi", max_token=1)
    with pytest.raises(ValueError, match="tools needs the chat template"):
        engine.submit([1], tools=[FUNCTION])
    with pytest.raises(pd.QueueFullError):
        pd.Engine(folder, sequences=1, queue=0).generate(["a", "b"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_fork_is_refused_and_does_not_hang(engine):
    if (child := os.fork()) == 0:
        try:
            engine.submit("Hi")
        except pd.Error as error:
            engine.close()
            os._exit(0 if "fork" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
