"""Times a server of OpenAI's completions under load: packdot, vLLM, llama.cpp or any other.

Each request is streamed, has a prompt of random tokens that no other shares, and runs to its token
limit. A new one starts whenever one ends. It needs only Python.
"""

import argparse
import asyncio
import dataclasses
import json
import os
import random
import statistics
import time
import urllib.parse
from collections.abc import AsyncIterator


@dataclasses.dataclass
class Timing:
    start: float
    arrivals: list[float] = dataclasses.field(default_factory=list)
    tokens: int = 0


async def body_of(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if head.split()[1] != b"200":
        raise SystemExit(f"the server refused: {(head + await reader.read(4096)).decode()}")
    if b"chunked" not in head:
        while data := await reader.read(1 << 16):
            yield data
        return
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:-2]


async def ask(url: urllib.parse.SplitResult, body: bytes) -> Timing:
    timing = Timing(time.perf_counter())
    secure = url.scheme == "https"
    port = url.port or (443 if secure else 80)
    reader, writer = await asyncio.open_connection(url.hostname, port, ssl=secure or None)
    head = (
        f"POST {url.path.rstrip('/')}/completions HTTP/1.1\r\nHost: {url.netloc}\r\n"
        f"Authorization: Bearer {os.environ.get('OPENAI_API_KEY', 'none')}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    )
    writer.write(head.encode() + body)
    rest = b""
    async for data in body_of(reader):
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            if not event.startswith(b"data: {"):
                continue
            chunk = json.loads(event.removeprefix(b"data: "))
            if "error" in chunk:
                raise SystemExit(f"a request failed: {chunk['error']}")
            if chunk["choices"]:
                timing.arrivals.append(time.perf_counter())
            if chunk.get("usage"):
                timing.tokens = chunk["usage"]["completion_tokens"]
    writer.close()
    return timing


async def run(arguments: argparse.Namespace, count: int) -> tuple[list[Timing], float]:
    settings = {
        "max_tokens": arguments.output,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"model": arguments.model} if arguments.model else {}),
        **json.loads(arguments.sampling),
    }
    words = range(arguments.vocabulary // 100, arguments.vocabulary)  # control tokens come first
    bodies = [
        json.dumps({"prompt": random.choices(words, k=arguments.input), **settings}).encode()
        for _ in range(count)
    ]
    url = urllib.parse.urlsplit(arguments.url)
    timings: list[Timing] = []

    async def client() -> None:
        while bodies:
            timings.append(await ask(url, bodies.pop()))

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(arguments.in_flight)))
    return timings, time.perf_counter() - start


def spread(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds) or [0.0]
    picked = {"median": statistics.median(ordered), "p99": ordered[len(ordered) * 99 // 100]}
    return {name: round(1000 * value, 3) for name, value in picked.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", help="for a server that needs it")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--in-flight", type=int, default=64)
    parser.add_argument("--input", type=int, default=1024, help="tokens in each prompt")
    parser.add_argument("--output", type=int, default=256, help="tokens in each answer")
    parser.add_argument("--vocabulary", type=int, default=32000, help="prompts stay below this id")
    parser.add_argument("--warm-up", type=int, default=8, help="requests before the timed ones")
    parser.add_argument("--sampling", default='{"temperature": 1, "top_p": 0.9}', help="as JSON")
    arguments = parser.parse_args()

    asyncio.run(run(arguments, arguments.warm_up))
    timings, seconds = asyncio.run(run(arguments, arguments.requests))
    if short := [each.tokens for each in timings if each.tokens != arguments.output]:
        raise SystemExit(f"{len(short)} answers have another length, such as {short[0]} tokens")
    gaps = [
        b - a for each in timings for a, b in zip(each.arrivals, each.arrivals[1:], strict=False)
    ]
    report = {
        "output_tokens_per_second": round(len(timings) * arguments.output / seconds, 1),
        "first_token_ms": spread([each.arrivals[0] - each.start for each in timings]),
        "between_tokens_ms": spread(gaps),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
