"""How text reaches `chat` and `run`: terminals, pipes and long conversations."""

import os
import pty
import re
import select
import signal
import subprocess
import termios
import threading

import pytest
from tiny_chat import ids, turn_ids, write_bigram_folder

OVERHEAD = len(turn_ids(b""))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each byte is a token, and every answer is "ok"."""
    return write_bigram_folder(
        tmp_path_factory.mktemp("chat") / "model", {"\n": {"o": 50}, "o": {"k": 50}}
    )


def prompt_sizes(log):
    found = re.findall(r"prompt: (\d+) tokens(?: after (\d+) cached)?", log)
    return [int(fresh) + int(cached or 0) for fresh, cached in found]


class Terminal:
    def __init__(self, *command):
        self.ours, self.theirs = pty.openpty()
        self.modes = termios.tcgetattr(self.theirs)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs)
        self.process = subprocess.Popen(
            command, env=os.environ | {"TERM": "xterm", "LC_ALL": "C"}, **streams
        )
        self.banner = self.wait_for(b"> ")

    def wait_for(self, text):
        seen = b""
        while not seen.endswith(text):
            assert select.select([self.ours], [], [], 60)[0], seen
            seen += os.read(self.ours, 1)
        return seen.decode(errors="replace")

    def type(self, keys):
        threading.Thread(target=os.write, args=(self.ours, keys), daemon=True).start()

    def size_of(self, keys):
        """The bytes in the message that these keys send, in a conversation of its own."""
        self.type(keys + b"\r/clear\r")
        (size,) = prompt_sizes(self.wait_for(b"stopped"))
        self.wait_for(b"/clear")
        self.wait_for(b"> ")
        return size - OVERHEAD


@pytest.fixture
def terminal(packdot, model):
    opened = Terminal(packdot.path, "chat", model, "--timings", "-t", "1", "--device", "cpu")
    yield opened
    opened.process.kill()
    opened.process.wait()
    os.close(opened.ours)
    os.close(opened.theirs)


def test_a_message_is_whole_however_it_is_entered(terminal):
    assert "\x1b[?2004h" in terminal.banner
    assert "device: cpu" in terminal.banner
    assert terminal.size_of(b"word " * 900) == 4500
    assert terminal.size_of(b"a\x1b[200~one\r\ttwo\r\n\r/exit\r\x1b[201~b") == len(
        "aone\n\ttwo\n\n/exit\nb"
    )
    assert terminal.size_of(b"\x1b[200~" + b"a line\r" * 1000 + b"\x1b[201~") == 7000
    assert terminal.size_of(b"one\x1b\rtwo") == 7
    assert terminal.size_of("Grüße 世界".encode()) == 14


def test_lines_can_be_edited_and_recalled(terminal):
    assert terminal.size_of("abcdé".encode() + b"\x7f\x1b[D\x1b[D\x0b") == 2
    assert terminal.size_of(b"\x1b[A\x1b[Axyz") == 5


@pytest.mark.parametrize("leaving", [b"/exit\r", b"\x04", signal.SIGTERM])
def test_the_terminal_is_left_as_it_was(terminal, leaving):
    terminal.type(b"/help\r")
    terminal.wait_for(b"start afresh")
    terminal.wait_for(b"> ")
    by_key = isinstance(leaving, bytes)
    terminal.type(leaving) if by_key else terminal.process.send_signal(leaving)
    terminal.wait_for(b"\x1b[?2004l")
    assert terminal.process.wait(60) == (0 if by_key else -leaving)
    assert termios.tcgetattr(terminal.theirs) == terminal.modes


def test_ctrl_c_drops_a_message(terminal):
    terminal.type(b"abc")
    terminal.wait_for(b"abc")
    while not select.select([terminal.ours], [], [], 0.2)[0]:
        terminal.process.send_signal(signal.SIGINT)
    terminal.wait_for(b"> ")
    assert terminal.size_of(b"de") == 2


def test_a_full_context_drops_the_oldest_turns(packdot, model):
    result = packdot(
        "chat", model, "-c", 256, "--system", "Be brief.", "--timings", input="0123456789\n" * 20
    )
    assert result.stdout == "ok\n" * 20
    assert "dropped the oldest turns" in result.stderr
    sizes = prompt_sizes(result.stderr)
    assert min(sizes) == sizes[0] and max(sizes) < 256


def test_a_piped_chat_takes_commands_and_names_its_device(packdot, model):
    result = packdot("chat", model, "--device", "reference", input="a\n/exit\nb\n")
    assert (result.stdout, result.stderr) == ("ok\n", "device: reference\n")


def test_a_prompt_and_a_file_are_joined(packdot, model):
    assert ids(packdot, model, "-p", "Sum up:", "-f", "-", input="text") == list(b"Sum up:\n\ntext")
    log = packdot(
        "run", model, "-p", "Sum up:", "-f", "-", "--device", "reference", input="text"
    ).stderr
    assert prompt_sizes(log) == [OVERHEAD + len("Sum up:\n\ntext")]
    assert "device: reference" in log and "warning" not in log


def test_piped_text_that_nothing_asked_for_is_left_unread(packdot, model):
    reading, writing = os.pipe()
    assert "warning" not in packdot("run", model, "-p", "a", stdin=reading).stderr
    os.write(writing, b"document")
    os.close(writing)
    assert (
        "standard input holds text that was not read"
        in packdot("run", model, "-p", "a", stdin=reading).stderr
    )
    assert os.read(reading, 99) == b"document"
    os.close(reading)


@pytest.mark.parametrize(
    ("data", "offset"),
    [
        ("one\ncafé au lait".encode("cp1252"), 7),
        ("plain text".encode("utf-16-le"), 1),
        ("Привет".encode("utf-16-be"), 0),
        (b"\xff\xfea\x00\x00\xd8b\x00", 4),
        (b"\xff\xfea\x00b", 4),
    ],
)
def test_other_encodings_are_refused_at_their_first_bad_byte(packdot, model, data, offset):
    for command in [["run", "-f", "-"], ["tokenize", "-f", "-"], ["eval", "-f", "-"], ["chat"]]:
        line = packdot.refusal(*command, model, input=data, encoding=None)
        assert re.search(rb"see byte %d\b" % offset, line), line


@pytest.mark.parametrize("option", ["--prompt", "--system", "--stop"])
def test_arguments_must_be_utf8(packdot, model, option):
    line = packdot.refusal("run", model, "-p", "a", option, os.fsdecode(b"caf\xe9"))
    assert f"{option} is not valid UTF-8: see byte 3" in line
