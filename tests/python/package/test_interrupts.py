"""Long calls leave the interpreter to other threads, and answer Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from expected import normal

import packdot as pd


def interrupt(call):
    """A second thread presses Ctrl-C during the call, which it can do only without the GIL.

    One that waited for the call to end would be raised too, so each test shows that it did not end.
    """
    # A shell has its background jobs ignore the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.15, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_quantising_ends_before_its_last_row():
    # The last row would be refused, with another exception.
    weights = np.tile(normal(64, 4096, dtype=np.float16), (256, 1))
    weights[-1] = np.inf
    interrupt(lambda: pd.quantize(weights, "iq4_xs", threads=1))


def test_saving_leaves_no_file(real_model, tmp_path):
    checkpoint = pd.Checkpoint(real_model, type="iq4_nl")
    interrupt(lambda: checkpoint.save(tmp_path / "model.gguf"))
    assert list(tmp_path.iterdir()) == []


def test_a_long_prompt_leaves_its_sequence_as_it_was(real_gguf):
    model = pd.LanguageModel(real_gguf, device=pd.Device("cpu", threads=1), sequences=2)
    sequence = model.new_sequence()
    model.step({sequence: [1, 2]})
    interrupt(lambda: model.step({sequence: [5] * 8000}))
    assert sequence.tokens == [1, 2]
    np.testing.assert_allclose(model.step({sequence: [3]})[0], model.logits([1, 2, 3])[2], atol=0.5)


def test_a_pipeline_gives_the_same_picture_afterwards(flux):
    def pipeline():
        return pd.ImagePipeline(flux.folder, device=pd.Device("cpu", threads=1))

    settings = {"width": 64, "height": 64, "seed": 1}
    interrupted, steps = pipeline(), []
    interrupt(
        lambda: interrupted.generate(
            "a fox", width=2048, height=2048, progress=lambda done, _: steps.append(done)
        )
    )
    assert 4 not in steps
    np.testing.assert_array_equal(
        interrupted.generate("a fox", **settings), pipeline().generate("a fox", **settings)
    )


def test_threads_that_share_a_matrix_get_the_same_bits():
    w, x = pd.quantize(normal(256, 512), "q4_k"), normal(8, 30, 512)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: pd.linear(rows, w), [*x] * 20))
    np.testing.assert_array_equal(results, [pd.linear(rows, w) for rows in x] * 20)


def test_a_daemon_thread_in_a_call_lets_the_process_end():
    program = """
import threading, time, numpy, packdot
x = numpy.ones((512, 512), "f")
w = packdot.quantize(x, "q4_0")
def work():
    while True:
        packdot.linear(x[:4], w)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(pd.__file__).parents[1], check=True)
