"""A full disk or a signal leaves the old file or none. Downloads are in test_hub.py."""

import json
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from tiny_folder import random_weights, write_folder


def room_for(size):
    """For preexec_fn: a write fails, as on a full disk, where a file would outgrow `size`."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def out(tmp_path):
    """A file from an earlier run, alone in its folder."""
    path = tmp_path / "out/old"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_keeps_the_old_file(packdot, tmp_path, out, room):
    folder = write_folder(tmp_path / "model")
    for words in [("quantize", "--type", "f32"), ("logits", "--tokens", "1," * 63 + "1", "-o")]:
        line = packdot.refusal(words[0], folder, *words[1:], out, preexec_fn=room_for(room))
        assert f"cannot write {out}: File too large" in line
        assert contents(out.parent) == {"old": b"old"}


def test_a_full_disk_behind_standard_output_is_reported(packdot, tmp_path):
    command = [packdot.path, "inspect", write_folder(tmp_path / "model")]
    with open(tmp_path / "listing", "w") as file:
        result = subprocess.run(
            command, stdout=file, stderr=subprocess.PIPE, preexec_fn=room_for(100), check=False
        )
    assert (result.returncode, result.stderr) == (1, b"packdot: cannot write to standard output\n")


def is_writing(process, folder):
    try:
        links = Path(f"/proc/{process.pid}/fd").iterdir()
        return any(folder in link.resolve().parents and link.stat().st_size for link in links)
    except FileNotFoundError:  # one was closed after it was listed
        return False


@pytest.fixture(scope="module")
def slow_to_quantize(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    return write_folder(folder, random_weights(32768), intermediate_size=32768)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_quantize_keeps_the_old_file(packdot, slow_to_quantize, out, name):
    command = [packdot.path, "quantize", slow_to_quantize, out, "--type", "iq4_nl", "-t", "1"]
    # A shell's background jobs, and so their children, start with SIGINT ignored.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not is_writing(process, out.parent):
            time.sleep(0.005)
        process.send_signal(signal.Signals[name])
    assert process.returncode == -signal.Signals[name]
    assert contents(out.parent) == {"old": b"old"}


def test_a_full_disk_keeps_the_old_picture(flux, out):
    command = ["image", flux.folder, *flux.inputs, "--steps", 1, "-t", 1, "-o", out]
    result = flux.packdot(*command, status=1, preexec_fn=room_for(100))
    assert f"cannot write {out}: File too large" in result.stderr.splitlines()[-1]
    assert contents(out.parent) == {"old": b"old"}


def test_a_full_disk_leaves_no_entry_in_the_text_cache(flux, tmp_path):
    def run(**options):
        command = ["image", flux.folder, *flux.inputs, "--only", "text", "-t", 1, "--json"]
        result = flux.packdot(*command, "--text-cache", tmp_path, **options)
        return json.loads(result.stdout)["text_source"], result.stderr

    source, warning = run(preexec_fn=room_for(100))
    assert source == "computed"
    assert "File too large; the projection is not kept" in warning
    assert contents(tmp_path) == {}
    assert [run(), run()] == [("computed", ""), ("disk", "")]
