"""`packdot serve` as a child process, and a model whose answers are scripted."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import time

import numpy as np
from tiny_chat import END, START, THINK, THOUGHT, chat_weights, edit_json, write_chat_folder
from tiny_folder import write_folder

PHRASES = [
    "<tool_call>",
    '\n{"name": "weather", ',
    '"arguments": {"city": "Köln"}}\n',
    "</tool_call>",
    "I should look.",
    "It is ",
    "<b>sunny</b>.",
]
CALL, NAME, ARGUMENTS, CALLED, LOOK, IT_IS, SUNNY = range(THOUGHT + 1, THOUGHT + 1 + len(PHRASES))
ANSWER = "It is <b>sunny</b>."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": SCHEMA}
# The prompt's last character picks the script. Only a whole tool loop leads to the answer.
SCRIPTED_TEMPLATE = """\
{{- bos_token }}{{ tools | tojson if tools }}
{%- for turn in messages %}
{{- raise_exception('system messages come first') if turn.role == 'system' and not loop.first }}
<|im_start|>{{ turn.role }}
{{ turn.content.split('</think>')[-1] }}
{%- for call in turn.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}{% endfor %}
<|im_end|>
{% endfor %}
{%- set last = messages[-1] %}
{%- set answered = last.role == 'tool' and last.tool_call_id == messages[-2].tool_calls[0].id %}
<|im_start|>assistant
{{- '!' if answered or not tools else ':' if enable_thinking is false else '?' }}"""


def write_scripted_folder(folder):
    follows = {ord("?"): THINK, THINK: LOOK, LOOK: THOUGHT, THOUGHT: CALL, ord(":"): CALL}
    follows |= {CALL: NAME, NAME: ARGUMENTS, ARGUMENTS: CALLED, ord("!"): IT_IS, IT_IS: SUNNY}
    weights = {
        name: np.ones_like(array) if array.ndim == 1 else np.zeros_like(array)
        for name, array in chat_weights(()).items()
    }
    table, head = np.zeros((2, SUNNY + 1, 64), np.float32)
    table[:, 0], head[END, 0] = 1, 10
    for channel, (before, after) in enumerate(follows.items(), 1):
        table[before], head[after, channel] = np.eye(64)[channel], 10
    write_chat_folder(folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added += [{"id": i, "content": text, "special": False} for i, text in enumerate(PHRASES, CALL)]
    assert added[0]["id"] == START
    edit_json(folder / "tokenizer.json", added_tokens=added)
    edit_json(folder / "tokenizer_config.json", chat_template=SCRIPTED_TEMPLATE)
    weights |= {"model.embed_tokens.weight": table, "lm_head.weight": head}
    return write_folder(folder, weights, vocab_size=SUNNY + 1, max_position_embeddings=2**20)


class Server:
    def __init__(self, packdot, model, *options, env=None):
        self.process = subprocess.Popen(
            [packdot.path, "serve", model, "--port", "0", *map(str, options)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, **(env or {})},
        )
        line = self.process.stdout.readline()
        found = re.search(r"http://[\d.]+:(\d+)", line)
        assert found, line
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        """Whatever it was asked, it ends cleanly and has logged nothing."""
        self.process.terminate() if kind is None else self.process.kill()
        log = self.process.communicate(timeout=60)[0]
        assert kind is not None or (self.process.returncode, log) == (0, "")

    def ask(self, path, body=None, method=None, **headers):
        """The status and the body, parsed if it is JSON. Underscores in headers become dashes."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as link:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            link.request(method or ("GET" if body is None else "POST"), path, data, named)
            response = link.getresponse()
            self.headers, text = response.headers, response.read().decode()
        is_json = text and self.headers["Content-Type"] == "application/json"
        return response.status, json.loads(text) if is_json else text

    def post(self, path, **body):
        status, result = self.ask(path, body)
        assert status == 200, result
        return result

    def send(self, body, path="/v1/completions"):
        """A socket on which the request has been sent, and nothing read."""
        link = socket.create_connection(("127.0.0.1", self.port), 60)
        link.sendall(raw_request(path, body))
        return link

    def metric(self, name):
        return float(re.search(rf"^packdot_{name} (\S+)", self.ask("/metrics")[1], re.MULTILINE)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while (now := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} is {now}"
            time.sleep(0.02)


def raw_request(path, body):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
