"""What the server refuses, and how it treats clients that stall or leave."""

import json
import signal
import socket
import time

import pytest
from serving import Server

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
ENDLESS = {"prompt": "a", "max_tokens": 200_000, "stream": True}


@pytest.fixture
def letters(packdot, letters_folder):
    return lambda *options, **more: Server(
        packdot, letters_folder, "-t", 1, "--device", "cpu", *options, **more
    )


def read_all(link):
    with link, link.makefile("rb") as file:
        return file.read()


def test_a_web_page_cannot_drive_it(scripted):
    own = f"localhost:{scripted.port}"
    assert scripted.ask(CHAT, HELLO, Host=own, Origin=f"http://{own}")[0] == 200
    assert scripted.ask(CHAT, HELLO, Host="[::1]:1")[0] == 200
    for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
        for method in ("POST", "OPTIONS"):
            assert scripted.ask(CHAT, HELLO, method, Origin=origin)[0] == 403
            assert "Access-Control-Allow-Origin" not in scripted.headers
    for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example:80"):
        assert scripted.ask(CHAT, HELLO, Host=host, Origin=f"http://{host}")[0] == 403
        assert scripted.ask("/metrics", Host=host)[0] == 403


def test_hosts_and_origins_can_be_allowed(letters):
    with letters("--allow-host", "Box.example", "--allow-origin", "https://site.example") as server:
        assert server.ask("/v1/models", Host="box.example:80")[0] == 200
        assert server.ask(CHAT, None, "OPTIONS", Origin="https://site.example")[0] == 200
        assert server.headers["Access-Control-Allow-Origin"] == "https://site.example"


def test_other_addresses_need_a_key(packdot, letters_folder):
    serve = ("serve", letters_folder, "--port", 0, "--host", "0.0.0.0")
    assert "--no-api-key" in packdot.refusal(*serve, status=2)
    assert "empty" in packdot.refusal(*serve, status=2, env={"PACKDOT_API_KEY": ""})


def test_a_key_guards_all_but_the_page_and_health(letters):
    with letters(env={"PACKDOT_API_KEY": "secret"}) as server:
        for wrong in ({}, {"Authorization": "Bearer secretsecret"}, {"X_Api_Key": "secre"}):
            assert [server.ask(path, **wrong)[0] for path in ("/v1/models", "/metrics")] == [
                401
            ] * 2
            assert (
                server.ask("/v1/messages", HELLO, **wrong)[1]["error"]["type"]
                == "authentication_error"
            )
        for right in ({"Authorization": "Bearer secret"}, {"X_Api_Key": "secret", "Host": "any"}):
            assert server.ask("/v1/models", **right)[0] == 200
        assert [server.ask(path)[0] for path in ("/", "/health")] == [200] * 2


def test_a_port_in_use_is_refused(packdot, scripted, scripted_folder):
    assert "in use" in packdot.refusal("serve", scripted_folder, "--port", scripted.port)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "truncated"),
        (b'{"messages": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 99, "nests deeper"),
        ({"messages": None}, "messages is missing"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content must be a string"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"n": 129}, "n must be a whole number from 1 to 128"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "1"}, "top_p must be a number"),
        ({"max_tokens": 1.5}, "max_tokens must be a whole number"),
        ({"logit_bias": {"999999": 1}}, "outside the vocabulary"),
        ({"logprobs": True, "top_logprobs": 33}, "0 to 32"),
        ({"stop": ["a"] * 33}, "32 stop strings"),
        ({"guided_json": {"type": "object"}}, "guided_json is not supported"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        (schema({"description": "a" * 200_000}), "more than 128 KiB"),
        (schema({"$ref": "other.json"}), "cannot be enforced"),
        (schema({"$ref": "#"}), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_by_their_cause(scripted, body, cause):
    status, result = scripted.ask(CHAT, HELLO | body if isinstance(body, dict) else body)
    assert (status, result["error"]["type"]) == (400, "invalid_request_error")
    assert cause in result["error"]["message"]


def test_bad_http_is_refused(scripted):
    assert scripted.ask("/nothing")[0] == 404
    assert [scripted.ask(CHAT)[0], scripted.ask("/health", {})[0]] == [405] * 2
    assert scripted.ask("/health", Filler="a" * 40_000)[0] == 431
    large = b" " * (16 << 20) + b"{}"
    assert scripted.ask("/v1/messages", large)[1]["error"]["type"] == "request_too_large"
    assert scripted.ask(CHAT, iter([large[:99], large[99:]]))[0] == 413
    link = socket.create_connection(("127.0.0.1", scripted.port))
    link.sendall(b"nonsense\r\n\r\n")
    assert read_all(link).startswith(b"HTTP/1.1 400")


def test_requests_as_tools_send_them(scripted):
    body = (
        b"\xef\xbb\xbf"
        + json.dumps(HELLO | {"new_field": 1}, indent=1).replace("\n", "\r\n").encode()
    )
    head = f"POST {CHAT}?beta=true HTTP/1.1\r\nContent-Length: {len(body)}\r\n".encode()
    link = socket.create_connection(("127.0.0.1", scripted.port))
    link.sendall(head + b"Expect: 100-continue\r\n\r\n")
    assert link.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
    link.sendall(body + head + b"Connection: close\r\n\r\n" + body)
    assert read_all(link).count(b"sunny") == 2


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(letters):
    with letters("--sequences", 1, "--queue", 1, "--no-prefix-cache") as server:
        running = server.send(ENDLESS | {"stream": False})
        server.wait_for("requests_running", 1)
        with running, server.send(ENDLESS):
            server.wait_for("requests_waiting", 1)
            assert server.ask("/v1/completions", {"prompt": "a"})[0] == 429
            assert server.headers["Retry-After"] == "1"
        for name in ("requests_waiting", "requests_running", "cache_used_bytes"):
            server.wait_for(name, 0)
        assert server.metric("output_tokens_total") < 100_000


def test_clients_that_stall_hold_up_nobody_and_are_dropped(letters):
    with letters("--idle-timeout", 1) as server:
        silent = socket.create_connection(("127.0.0.1", server.port), 60)
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        with server.send(ENDLESS | {"logprobs": 32, "n": 8}):
            server.wait_for("requests_running", 8)
            assert server.post("/v1/completions", prompt="a")["usage"]["completion_tokens"] == 16
            server.wait_for("requests_running", 0)
        assert read_all(silent) == b""


def test_sigterm_lets_running_answers_finish(letters):
    with letters() as server:
        idle = socket.create_connection(("127.0.0.1", server.port), 60)
        link = server.send(ENDLESS | {"max_tokens": 8000})
        start = link.recv(1)
        server.process.terminate()
        assert read_all(idle) == b""
        with pytest.raises(ConnectionRefusedError):
            server.ask("/health")
        body = start + read_all(link)
        assert b'"length"' in body
        assert body.endswith(b"data: [DONE]\n\n")
        server.process.wait(60)


def test_ctrl_c_stops_it_at_once(letters):
    with letters() as server, server.send(ENDLESS) as link:
        link.recv(1)
        time.sleep(0.05)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(20)
