"""A crowd of clients, some of which leave, on too little cache."""

import asyncio
import collections
import json
import random
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from serving import Server, raw_request

KINDS = 48


def requests_of_every_kind():
    chance = random.Random(1)
    starts = ["".join(chance.choices("abcdefgh ", k=k)) for k in (0, 70, 140)]
    for i in range(KINDS):
        text = starts[i % 3] + "".join(chance.choices("abc", k=chance.randint(1, 50)))
        chat = [{"role": "user", "content": text}]
        settings = {"seed": i, "top_p": 0.9, "top_k": 2, "presence_penalty": i % 2}
        tokens = chance.randint(1, 24)
        yield [
            ("/v1/completions", {"prompt": text, "max_tokens": tokens, **settings}),
            ("/v1/chat/completions", {"messages": chat, "max_tokens": tokens, "n": 2, **settings}),
            ("/v1/messages", {"messages": chat, "max_tokens": tokens, **settings}),
            ("/v1/responses", {"input": text, "max_output_tokens": tokens, **settings}),
            ("/v1/embeddings", {"input": text, "dimensions": 2}),
            (
                "/v1/completions",
                {
                    "prompt": text,
                    "response_format": {"type": "regex", "pattern": "[a-m]{5}"},
                    **settings,
                },
            ),
            ("/v1/completions", {"prompt": [10**6]}),
        ][i % 7]


def gist(response):
    """The status, and the text of each choice or the numbers of an embedding."""
    head, body = response.split(b"\r\n\r\n", 1)
    status = int(head.split()[1])
    texts = collections.defaultdict(str)
    for part in re.findall(rb"^(?:data: )?(\{.*)", body, re.MULTILINE) if status == 200 else ():
        value = json.loads(part)
        assert not value.get("error")
        for choice in value.get("choices", []):
            message = choice.get("delta", choice.get("message", {}))
            texts[choice["index"]] += choice.get("text", message.get("content", ""))
        if "data" in value:
            return status, pytest.approx(value["data"][0]["embedding"], abs=0.01)
        if value.get("type") in ("message", "content_block_delta"):
            texts[0] += (value.get("delta") or value["content"][0])["text"]
        if value.get("object") == "response" or value.get("type") == "response.output_text.delta":
            texts[0] += value.get("delta") or value["output"][0]["content"][0]["text"]
    return status, dict(texts)


async def ask(port, path, body, leaves=False):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(raw_request(path, body))
    try:
        return await reader.read(1 if leaves and body["stream"] else 0 if leaves else -1)
    finally:
        writer.close()


def resident_bytes(server):
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * resource.getpagesize()


def test_every_answer_is_right_or_refused_and_memory_stays_flat(packdot, letters_folder):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    options = ("-t", 1, "--device", "cpu", "--cache-memory", 1, "--sequences", 48, "--queue", 1000)
    kinds = list(requests_of_every_kind())
    statuses = collections.Counter()

    async def crowd(server, expected, count, clients):
        chance = random.Random(count)
        left = iter(range(count))

        async def client():
            for _ in left:
                kind, leaves = chance.randrange(KINDS), chance.random() < 0.1
                path, body = kinds[kind]
                response = await ask(
                    server.port, path, body | {"stream": chance.random() < 0.5}, leaves
                )
                if not leaves:
                    status, got = gist(response)
                    statuses[status] += 1
                    assert (
                        status == 429 or (status, getattr(got, "expected", got)) == expected[kind]
                    )

        await asyncio.gather(*(client() for _ in range(clients)))

    with Server(packdot, letters_folder, *options) as server:
        expected = [gist(asyncio.run(ask(server.port, *kind))) for kind in kinds]
        assert all(texts for status, texts in expected if status == 200 and isinstance(texts, dict))

        links = [
            server.send({"prompt": "a", "max_tokens": 4000, "stream": True}) for _ in range(1000)
        ]
        assert all(link.recv(12) == b"HTTP/1.1 200" for link in links)
        assert server.metric("requests_running") + server.metric("requests_waiting") > 900
        for link in links:
            link.close()
        server.wait_for("requests_waiting", 0)

        asyncio.run(crowd(server, expected, 5000, 1200))
        # Each thread's arena of malloc takes this long to reach its size.
        asyncio.run(crowd(server, expected, 15_000, 200))
        settled = resident_bytes(server)
        asyncio.run(crowd(server, expected, 20_000, 200))
        assert resident_bytes(server) < settled + (4 << 20)
        assert statuses[200] > 28_000
        assert server.metric("preemptions_total") > 0
        assert server.metric("cached_tokens_total") > 0
        server.wait_for("requests_running", 0)


def test_the_load_script_reports(packdot, letters_folder):
    script = Path(__file__).parents[3] / "bench/serve.py"
    with Server(packdot, letters_folder, "-t", 1) as server:
        options = [
            "--requests",
            "6",
            "--in-flight",
            "3",
            "--input",
            "9",
            "--output",
            "99",
            "--vocabulary",
            "200",
        ]
        command = [sys.executable, script, "--url", f"{server.url}/v1", *options]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        server.wait_for("output_tokens_total", 14 * 99)
    assert report["output_tokens_per_second"] > 0
    assert 0 < report["first_token_ms"]["median"] <= report["first_token_ms"]["p99"]
