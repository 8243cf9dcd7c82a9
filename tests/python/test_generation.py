"""`run` and `chat` on the real model."""

import os
import pty
import re
import select
import signal
import subprocess

import pytest

QUESTION = "What is the capital of France?"
LONG_TASK = "Write a very long story about a dragon."


@pytest.fixture(scope="module")
def model(packdot, real_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("generation") / "model.gguf"
    packdot("quantize", real_model, path, "--type", "q8_0")
    return path


def test_a_greedy_answer_equals_that_of_transformers(packdot, need, real_model):
    transformers, torch = need("transformers"), need("torch")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    reference = transformers.AutoModelForCausalLM.from_pretrained(real_model).float()
    tokens = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=7)
    answer = tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)
    assert "Paris" in answer

    result = packdot(
        "run", real_model, "-p", QUESTION, "--system", "Be brief.", "--temp", 0, "-n", 7
    )
    assert result.stdout == answer + "\n"
    assert f"prompt: {len(prompt)} tokens" in result.stderr


def test_the_reason_for_stopping_is_stated(packdot, model):
    ended = packdot("run", model, "-f", "-", "--temp", 0, input=QUESTION)
    assert "Paris" in ended.stdout
    assert "<|im_end|>" not in ended.stdout
    assert "stopped: end token" in ended.stderr

    counting = ["run", model, "--raw", "-p", "one, two, three, four,", "--temp", 0]
    limited = packdot(*counting, "-n", 3)
    assert limited.stdout == " five, six\n"
    assert "stopped: token limit" in limited.stderr
    full = packdot(*counting, "-c", 11)
    assert full.stdout == limited.stdout
    assert "stopped: context full (11 tokens" in full.stderr


def test_a_seed_repeats_an_answer(packdot, model):
    story = ["run", model, "-p", LONG_TASK, "-n", 16, "--temp", 1.5]
    first = packdot(*story)
    seed = re.search(r"seed: (\d+)", first.stderr)[1]
    assert packdot(*story, "--seed", seed).stdout == first.stdout
    assert packdot(*story, "--seed", 1).stdout != packdot(*story, "--seed", 2).stdout


def test_top_p_of_zero_is_greedy(packdot, model):
    story = ["run", model, "-p", LONG_TASK, "-n", 8]
    assert packdot(*story, "--temp", 5, "--top-p", 0).stdout == packdot(*story, "--temp", 0).stdout


def test_a_context_beyond_the_trained_one_is_warned_of(packdot, model):
    def log(context):
        options = ["-n", 0, "-c", context, "--temp", 0, "--device", "cpu:portable"]
        return packdot("run", model, "-p", QUESTION, *options).stderr

    quiet = "prompt: 0 tokens; answer: 0 tokens; device: cpu:portable; stopped: token limit\n"
    assert log(8192) == quiet
    assert "trained for 8192 tokens" in log(8193)


def test_refusals(packdot, model):
    line = packdot.refusal("run", model, "--raw", "-p", " a" * 40, "-c", 32)
    assert "40 tokens" in line
    assert "context of 32" in line
    assert "empty" in packdot.refusal("run", model, "--raw", "-p", "")
    assert "-p or -f" in packdot.refusal("run", model, status=2)
    assert "--top-p" in packdot.refusal("run", model, "-p", "a", "--top-p", 2, status=2)
    assert "--raw" in packdot.refusal("run", model, "-p", "a", "--raw", "--system", "b", status=2)


def test_a_piped_chat_remembers_and_reuses_its_cache(packdot, model):
    lines = f"{QUESTION}\r\n\nAnd of Italy?\n/clear\n{QUESTION}"
    result = packdot("chat", model, "--temp", 0, "-n", 12, "--timings", input=lines)
    first, second, third = result.stdout.splitlines()
    assert "Paris" in first
    assert "Rome" in second
    assert third == first
    opening = int(re.match(r"prompt: (\d+)", result.stderr)[1])
    cached = [int(count) for count in re.findall(r"after (\d+) cached", result.stderr)]
    assert cached[0] > opening
    assert cached[1] == opening - 1


def test_ctrl_c_stops_an_answer_and_ctrl_d_leaves(packdot, model):
    ours, theirs = pty.openpty()

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)

    command = [packdot.path, "chat", model, "--temp", "0"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        wait_for(b"> ")
        os.write(ours, LONG_TASK.encode() + b"\n")
        wait_for(b"dragon.\r\n")
        wait_for(b" ")
        process.send_signal(signal.SIGINT)
        wait_for(b"stopped: cancelled")
        wait_for(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
