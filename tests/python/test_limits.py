"""Each limit of docs/limits.md is refused by name, in little memory and time."""

import json
import os
import resource
import struct
import subprocess
import sys

import pytest
from tiny_chat import edit_json, write_chat_folder

MIB = 1 << 20
# A child's peak includes its parent's at the fork, so a small process stands between.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
"""


@pytest.fixture
def refusal(packdot, record_property):
    def run(*arguments, stdin=subprocess.DEVNULL):
        command = [sys.executable, "-S", "-c", MEASURE, packdot.path, *map(str, arguments)]
        result = subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=60)
        status, kilobytes, seconds = result.stdout.split()[-3:]
        record_property("cost", f"{int(kilobytes) * 1024 / 1e6:.0f} MB, {float(seconds):.2f} s")
        assert int(status) in (1, 2), result.stderr
        assert int(kilobytes) * 1024 < 200e6
        (line,) = result.stderr.splitlines()
        return line

    return run


@pytest.fixture
def model(tmp_path):
    return write_chat_folder(tmp_path / "model")


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=1, tensors=0):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


def number(key, value):
    return text(key) + struct.pack("<II", 4, value)


def array(key, kind, count):
    return text(key) + struct.pack("<IIQ", 9, kind, count)


GGUF = {
    "keys are above the limit of 4096": lambda: header(keys=1 << 40),
    "tensors are above the limit of 65536": lambda: header(tensors=1 << 40),
    "goes on past its end": lambda: header() + struct.pack("<Q", 1 << 62),
    "limit of 4194304 elements": lambda: header() + array(b"a", 8, 1 << 40),
    "larger than 64 MiB": lambda: header() + array(b"a", 8, 1 << 22) + text(b"x" * 16) * 3_000_000,
    "nested arrays": lambda: header() + array(b"a", 9, 1),
    "name has 60000000 bytes": lambda: header(0, 1) + text(b"x" * 60_000_000),
    "its shape overflows": lambda: (
        header(0, 1) + text(b"a") + struct.pack("<IQQ", 2, 1 << 40, 1 << 40)
    ),
    "must be 1 to 67108864": lambda: header() + number(b"general.alignment", 1 << 31),
    "parts are above the limit of 1024": lambda: header() + number(b"split.count", 99999),
    "duplicate metadata key": lambda: (
        header(4096) + b"".join(number(b"x" * 16000 + b"%04d" % (i % 4095), 0) for i in range(4096))
    ),
}


@pytest.mark.parametrize("cause", GGUF)
def test_gguf(refusal, tmp_path, cause):
    (tmp_path / "m.gguf").write_bytes(GGUF[cause]())
    assert cause in refusal("inspect", tmp_path / "m.gguf")


def sparse_file(path, start, size):
    path.write_bytes(start)
    os.truncate(path, size)


@pytest.mark.parametrize(
    ("name", "start", "size", "cause"),
    [
        ("config.json", b"{", 17 * MIB, "more than 16 MiB"),
        ("tokenizer.json", b"{", 129 * MIB, "more than 128 MiB"),
        ("tokenizer.json", b'{"a": "', 127 * MIB, "is truncated"),
        ("chat_template.jinja", b"a", 1 << 32, "larger than 16 MiB"),
        ("chat_template.jinja", b"a", 15 * MIB, "the limit is 262144"),
        ("model.safetensors", struct.pack("<Q", 1 << 30) + b"{", 1 << 31, "larger than 8 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_sizes_of_a_folder_s_files(refusal, model, name, start, size, cause):
    sparse_file(model / name, start, size)
    assert cause in refusal("run", model, "-p", "Hi", "--device", "cpu")


@pytest.mark.parametrize(
    ("name", "part", "count", "cause"),
    [
        ("config.json", "[", 15 * MIB, "deeper than 64"),
        ("config.json", "{},", 5 * MIB, "more than 1048576 values"),
        ("tokenizer.json", "{},", 20 * MIB, "more than 8388608 values"),
        ("tokenizer.json", "NaN,", 20 * MIB, "more than 8388608 values"),
    ],
)
def test_json(refusal, model, name, part, count, cause):
    (model / name).write_text('{"a": [' + part * count + "0]}")
    assert cause in refusal("tokenize", model, "-p", "Hi")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"vocab_size": 2**31 - 1}, "the limit is 4194304"),
        ({"hidden_size": 2**40}, "hidden_size must be a whole number"),
        ({"head_dim": 2**30}, "at most 576"),
    ],
)
def test_counts_in_a_config(refusal, model, fields, cause):
    edit_json(model / "config.json", **fields)
    assert cause in refusal("tokenize", model, "-p", "Hi")


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "5000000 steps"),
        ("{{ messages | tojson | length }}", "5000000 steps"),
        ("{% set n.a = [n.a, n.a] %}{{ n.a == n.a }}", "the limit of"),
        ("{% set n.a = n.a + ['x' * 99999] %}", "5000000 steps"),
        ("{% set n.a = n.a + n.a + [{}] %}", "5000000 steps"),
        ("{{ 'x' * 9999 }}", "4194304 characters"),
        ("{{ range(10 ** 9) }}", "100000"),
        ("{{ f() }}", "limit of 16"),
        ("{{ " + "(" * 9999 + " }}", "limit of 100"),
    ],
    ids=lambda value: value[:40],
)
def test_templates(refusal, model, body, cause):
    opening = "{% set n = namespace(a=[]) %}{% macro f() %}{{ f() }}{% endmacro %}"
    (model / "chat_template.jinja").write_text(opening + LOOP.replace("BODY", body))
    messages = json.dumps([{"role": "user", "content": "Hi"}])
    assert cause in refusal("tokenize", model, "--chat", "-p", messages)


def test_texts(refusal, model, tmp_path):
    sparse_file(tmp_path / "text", b"a", 1 << 32)
    assert "limit of 512 MiB" in refusal("tokenize", model, "-f", tmp_path / "text")
    with open(tmp_path / "text") as text:
        assert "limit of 64 MiB" in refusal("chat", model, "--device", "cpu", stdin=text)
    assert "limit of 64 MiB" in refusal("run", model, "-f", "/dev/zero")
    (tmp_path / "text").write_text("a" * 60 * MIB)
    assert "4194304 characters" in refusal("run", model, "-f", tmp_path / "text")


def test_the_context_and_a_picture(refusal, model, tmp_path):
    context = ["-c", 2**24 + 1, "--device", "cpu"]
    assert "context must be 1 to 16777216" in refusal("run", model, "-p", "Hi", *context)
    picture = ["-p", "a fox", "-o", tmp_path / "a.png", "--size", "65536x65536"]
    assert "4096x4096" in refusal("image", model, *picture)


def test_a_limit_on_addresses_says_what_would_fit(packdot, model):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    def run(context, **options):
        arguments = ["-p", "Hi", "-n", 1, "-t", 1, "--device", "cpu", "-c", context]
        return packdot("run", model, *arguments, preexec_fn=limit, **options).stderr

    line = run(2**24, status=1)
    assert "a KV cache for 16777216 tokens takes 4.29 GB; a context of about " in line
    fitting = int(line.split("about ")[1].split()[0])
    assert 2**21 < fitting < 2**22
    assert "answer: 1 tokens" in run(fitting)


def test_a_limit_on_memory(packdot, model):
    def refusal(limit):
        arguments = ["run", model, "-p", "Hi", "--device", "cpu"]
        return packdot.refusal(*arguments, env={"PACKDOT_MEMORY_LIMIT": limit})

    assert "out of memory: the weights take 628.0 kB, but cpu" in refusal(0)
    assert "must be a whole number of megabytes, not '8G'" in refusal("8G")
