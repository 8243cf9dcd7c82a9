"""Adapters that requests name as their model."""

from concurrent.futures import ThreadPoolExecutor

from serving import Server
from tiny_adapter import write_adapter
from tiny_chat import chat_weights, write_chat_folder

PROMPT = "Name a fruit, please. " * 8


def test_each_name_gets_its_own_answers(packdot, tmp_path):
    base = write_chat_folder(tmp_path / "base", ())
    paths = {"base": None, "sql": tmp_path / "first", "a=b": tmp_path / "a=b"}
    expected = {}
    for seed, (name, path) in enumerate(paths.items()):
        if path:
            write_adapter(path, chat_weights(()), seed)
        options = [
            "--raw",
            "-p",
            PROMPT,
            "-n",
            12,
            "--temp",
            0,
            *(["--lora", path] if path else []),
        ]
        expected[name] = packdot("run", base, "--device", "cpu", *options).stdout.strip()
    assert len(set(expected.values())) == 3

    options = ["--lora", f"sql={paths['sql']}", "--lora", paths["a=b"], "--device", "cpu"]
    with Server(packdot, base, *options) as server, ThreadPoolExecutor(6) as threads:
        assert "the model sql" in server.process.stdout.readline()
        assert "the model a=b" in server.process.stdout.readline()
        listed = server.ask("/v1/models")[1]["data"]
        assert [(each["id"], each.get("parent")) for each in listed] == [
            ("base", None),
            ("sql", "base"),
            ("a=b", "base"),
        ]

        def answer(name):
            body = {"model": name, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
            result = server.post("/v1/completions", **body)
            return result["model"], result["choices"][0]["text"]

        assert list(threads.map(answer, [*paths] * 4)) == list(expected.items()) * 4
        assert server.metric("cached_tokens_total") > 0
        for body, wanted in [({"model": "sqll"}, 404), ({}, 400)]:
            status, result = server.ask("/v1/completions", body | {"prompt": "a"})
            assert status == wanted and "base, sql, a=b" in result["error"]["message"]


def test_names_must_differ(packdot, tmp_path):
    base = write_chat_folder(tmp_path / "base", ())
    write_adapter(tmp_path / "a", chat_weights(()))
    serve = ["serve", base, "--port", 0, "--lora", tmp_path / "a"]
    assert "two adapters have the name a" in packdot.refusal(*serve, "--lora", tmp_path / "a")
    assert "NAME=PATH" in packdot.refusal(*serve, "--name", "a")
