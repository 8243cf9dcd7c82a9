"""A broken model is refused in one line that names the file or the tensor, and the cause."""

import json
import os
import pty
import shutil
import subprocess
import tty

import numpy as np
import pytest
from tiny_chat import TEMPLATE, VOCABULARY, Gguf, edit_json, write_chat_folder
from tiny_flux import bfl_transformer, write_bundle

RUN = ["-p", "Hi", "-n", 4, "-t", 1, "--temp", 0]
TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
DOWN = "blk.1.ffn_down.weight"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\x08"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 9\n" % 0
WEB_PAGE = b"<!doctype html>\n<html><head><title>Sign in</title></head></html>\n"
FOLDER_FILES = [
    *["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"],
    *["tokenizer_config.json", "chat_template.jinja"],
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = write_chat_folder(tmp_path_factory.mktemp("plain") / "model")
    edit_json(folder / "generation_config.json", do_sample=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "model")


@pytest.fixture(scope="module")
def gguf(packdot, plain):
    return Gguf.convert(packdot, plain)


@pytest.fixture
def refused(packdot, tmp_path):
    def check(model, *words):
        # The folder is named after the test, and so may hold the very words that are looked for.
        line = packdot.refusal("run", model, *RUN).replace(str(tmp_path), "")
        assert all(word in line for word in words), line

    return check


@pytest.mark.parametrize("name", FOLDER_FILES)
def test_what_a_failed_download_leaves_in_a_folder(folder, refused, name):
    whole = (folder / name).read_bytes()
    cases = [(b"", "is empty"), (LFS_POINTER, "Git LFS pointer"), (WEB_PAGE, "HTML")]
    if not name.endswith(".jinja"):
        cases.append((whole[: len(whole) // 2], "truncated"))
    for contents, cause in cases:
        (folder / name).write_bytes(contents)
        refused(folder, f"/{name}", cause)


@pytest.mark.parametrize("name", FOLDER_FILES)
def test_a_link_whose_blob_is_gone(folder, refused, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/0123")
    refused(folder, f"/{name}", "link")


def test_a_link_to_a_gguf_file_that_is_gone(refused, tmp_path):
    (tmp_path / "m.gguf").symlink_to("../blobs/0123")
    refused(tmp_path / "m.gguf", "m.gguf", "link")


@pytest.mark.parametrize("cause", ["Git LFS", "HTML"])
def test_a_failed_download_of_a_template(packdot, plain, tmp_path, cause):
    (tmp_path / "t.jinja").write_bytes(WEB_PAGE if cause == "HTML" else LFS_POINTER)
    line = packdot.refusal("run", plain, *RUN, "--chat-template", tmp_path / "t.jinja")
    assert "t.jinja" in line and cause in line


def test_a_bad_part_is_named_whichever_is_opened(gguf, refused, tmp_path):
    first, second, third = gguf.write(tmp_path / "m.gguf", split_max_tensors=7)
    for bad, opened in [(second, first), (first, third)]:
        whole = bad.read_bytes()
        for contents, cause in [
            (whole[:-100], "truncated"),
            (whole[:40], "truncated"),
            (LFS_POINTER, "Git LFS pointer"),
            (WEB_PAGE, "HTML"),
        ]:
            bad.write_bytes(contents)
            refused(opened, bad.name, cause)
        bad.unlink()
        refused(opened, bad.name, "of 3 is missing")
        bad.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda array: None, f"has no tensor {DOWN}"),
        (lambda array: array.T.copy(), f"{DOWN} must be [64, 256], not [256, 64]"),
        (lambda array: array[None], f"{DOWN} must be [64, 256], not [1, 64, 256]"),
        (lambda array: array.astype(np.int32), f"{DOWN} has the unsupported type I32"),
    ],
)
def test_a_missing_or_misshapen_tensor(gguf, refused, tmp_path, change, cause):
    refused(*gguf.write(tmp_path / "m.gguf", tensors={DOWN: change(gguf.tensors[DOWN])}), cause)


@pytest.mark.parametrize("size", [VOCABULARY - 1, VOCABULARY + 1])
@pytest.mark.parametrize("command", ["run", "chat", "eval"])
def test_a_vocabulary_of_another_size(packdot, gguf, tmp_path, size, command):
    tokens, types = gguf.keys[TOKENS][0] + ["extra"], gguf.keys[TYPES][0] + [1]
    keys = {TOKENS: (tokens[:size], "STRING"), TYPES: (types[:size], "INT32")}
    (path,) = gguf.write(tmp_path / "m.gguf", keys)
    (tmp_path / "text").write_text("Hello there. " * 4)
    options = {"run": RUN, "chat": [], "eval": ["-f", tmp_path / "text", "-c", 16]}[command]
    line = packdot.refusal(command, path, *options).replace(str(tmp_path), "")
    assert all(word in line for word in ["vocabulary", str(size), str(VOCABULARY)]), line


def test_a_head_for_another_vocabulary(gguf, refused, tmp_path):
    tensors = {"output.weight": gguf.tensors["output.weight"][:-1]}
    cause = f"output.weight must be [{VOCABULARY}, 64], not [{VOCABULARY - 1}, 64]"
    refused(*gguf.write(tmp_path / "m.gguf", tensors=tensors), cause)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.pre": ("viking", "STRING")}, "pre-tokenizer 'viking' is not supported"),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.merges": None}, "tokenizer.ggml.merges is missing"),
        ({"llama.block_count": ("2", "STRING")}, "llama.block_count does not hold integers"),
        ({"llama.block_count": (1.5, "FLOAT32")}, "llama.block_count does not hold integers"),
        ({"llama.attention.head_count_kv": ([2, 4], "INT32")}, "head_count_kv must hold one value"),
    ],
)
def test_gguf_keys_that_would_go_wrong(gguf, refused, tmp_path, keys, cause):
    refused(*gguf.write(tmp_path / "m.gguf", keys), cause)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rms_norm_eps": np.nan}, "rms_norm_eps"),
        ({"rope_theta": np.inf}, "rope_theta"),
        ({"model_type": "mamba2", "time_step_limit": [0, np.inf]}, "architecture mamba2"),
    ],
)
def test_a_config_with_numbers_that_are_not_finite(folder, refused, config, cause):
    edit_json(folder / "config.json", **config)
    refused(folder, "config.json", cause)


# Where in a block its f16 scale lies, and its offset if it has one.
F16_FIELDS = {
    **{name: [0] for name in ["q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs", "q1_0", "q2_0", "pq2_0"]},
    **{name: [0, 2] for name in ["q4_1", "q5_1", "q4_k", "q5_k"]},
    **{"q2_k": [80, 82], "q3_k": [108], "q6_k": [208], "tq1_0": [52], "tq2_0": [64]},
    **{"tq2_0_g128": [32], "ptq1_0": [26]},
}
NOT_FINITE = {
    **{
        name: [(at, np.float16(value)) for at in fields for value in (np.nan, -np.inf)]
        for name, fields in F16_FIELDS.items()
    },
    "q8_k": [(0, np.float32(np.nan)), (0, np.float32(np.inf))],
    "mxfp4": [(0, np.uint8(0xFF))],
}


def tensor_start(packdot, path, name):
    tensors = json.loads(packdot("inspect", path, "--json").stdout)["tensors"]
    later = tensors[[tensor["name"] for tensor in tensors].index(name) :]
    return path.stat().st_size - sum(-(-tensor["bytes"] // 32) * 32 for tensor in later)


def overwrite(path, whole, at, value):
    path.write_bytes(whole[:at] + value.tobytes() + whole[at + value.nbytes :])


@pytest.mark.parametrize("name", NOT_FINITE)
def test_a_scale_that_is_not_finite(packdot, plain, refused, tmp_path, name):
    path = tmp_path / "m.gguf"
    packdot("quantize", plain, path, "--type", name, "--pure", "--force", "-t", 1)
    whole, start = path.read_bytes(), tensor_start(packdot, path, DOWN)
    for at, value in NOT_FINITE[name]:
        overwrite(path, whole, start + at, value)
        refused(path, DOWN, "not finite")


def test_a_bad_scale_is_found_in_an_unused_row_and_is_not_copied(packdot, plain, refused, tmp_path):
    path, out = tmp_path / "m.gguf", tmp_path / "out.gguf"
    packdot("quantize", plain, path, "--type", "q8_0", "-t", 1)
    start = tensor_start(packdot, path, "token_embd.weight")
    overwrite(path, path.read_bytes(), start, np.float16(np.nan))
    refused(path, "token_embd.weight", "not finite")
    for name in ["q8_0", "f16"]:
        line = packdot.refusal("quantize", path, out, "--type", name, "-t", 1)
        assert "token_embd.weight" in line and "not finite" in line
    assert not out.exists()


def test_a_bad_scale_in_an_image_model_is_refused_before_any_step(packdot, flux, tmp_path):
    def refusal(model):
        options = ["--vae", flux.folder, *flux.inputs, "--steps", 1, "-t", 1]
        return packdot.refusal("image", model, *options, "-o", tmp_path / "a.png")

    path, bundle, stem = tmp_path / "m.gguf", tmp_path / "bundle", "double_blocks.0.img_mlp.2"
    packdot("quantize", flux.folder, path, "--type", "q8_0", "-t", 1)
    write_bundle(bundle, bfl_transformer(flux.pipeline.transformer))
    for model, file, at in [
        (path, path, tensor_start(packdot, path, f"{stem}.weight")),
        (bundle, bundle / f"{stem}.scales", 0),
    ]:
        overwrite(file, file.read_bytes(), at, np.float16(np.nan))
        line = refusal(model)
        assert stem in line and "not finite" in line


@pytest.mark.parametrize("part", ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_down"])
def test_a_float_weight_that_is_not_finite_never_gives_an_answer(packdot, gguf, tmp_path, part):
    name = f"blk.0.{part}.weight"
    damaged = gguf.tensors[name].astype(np.float16)
    damaged[9, 9] = np.nan
    (path,) = gguf.write(tmp_path / "m.gguf", tensors={name: damaged})
    # Rounding to a few bits must not turn the NaN into a number.
    for options in [[], ["--kv", "affine4", "--kv-window", 0, "--kv-sink", 0]]:
        assert "finite" in packdot.refusal("run", path, *RUN, *options)
    line = packdot.refusal("run", path, *RUN, "--type", "q8_0")
    assert name in line and "not finite" in line


@pytest.fixture
def on_terminal(packdot):
    """Runs the command with both outputs on a terminal, and returns what the terminal got."""

    def run(*arguments):
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        command = [packdot.path, *map(str, arguments)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs):
            os.close(theirs)
            seen = b""
            with open(ours, "rb", buffering=0) as terminal:
                try:
                    while piece := terminal.read(4096):
                        seen += piece
                except OSError:  # how Linux reports that the other end has closed
                    pass
        return seen.decode()

    return run


def assert_escaped(text):
    assert "x1b]0;title" in text.replace("u001b", "x1b")
    assert not set(text) & set("\x1b\x07\x9b\x08"), text


NASTY_KEYS = {
    "RoPE scaling": {"llama.rope.scaling.type": ESCAPES},
    "pre-tokenizer": {"tokenizer.ggml.pre": ESCAPES},
    "tokenizer": {"tokenizer.ggml.model": ESCAPES},
    "exception": {"tokenizer.chat_template": f"{{{{ raise_exception('{ESCAPES}') }}}}"},
}


@pytest.mark.parametrize("keys", NASTY_KEYS.values(), ids=NASTY_KEYS)
def test_escapes_in_a_refusal(gguf, on_terminal, tmp_path, keys):
    keys = {name: (text, "STRING") for name, text in keys.items()}
    assert_escaped(on_terminal("run", *gguf.write(tmp_path / "m.gguf", keys), *RUN))


def test_escapes_in_names_templates_and_answers(gguf, on_terminal, tmp_path):
    tokens, types = list(gguf.keys[TOKENS][0]), list(gguf.keys[TYPES][0])
    tokens[ord("?")], types[ord("?")] = ESCAPES, 4
    keys = {
        TOKENS: (tokens, "STRING"),
        TYPES: (types, "INT32"),
        "general.name": (ESCAPES, "STRING"),
        "tokenizer.chat_template": (ESCAPES + "\n\n", "STRING"),
    }
    (path,) = gguf.write(tmp_path / f"{ESCAPES}.gguf", keys)
    assert_escaped(on_terminal("run", path, *RUN))
    assert_escaped(on_terminal("tokenize", path, "--render", "-p", "[]"))
    assert_escaped(on_terminal("inspect", path))
    assert_escaped(on_terminal("inspect", path, "--json"))
    assert_escaped(on_terminal("quantize", path, f"{path}.out", "--type", "f16", "-t", 1))
    assert_escaped(on_terminal("bench", "model", path, "-p", 1, "-n", 0, "-t", 1, "--json"))

    (path,) = gguf.write(tmp_path / "m.gguf", tensors={ESCAPES: np.zeros(1, np.float32)})
    assert_escaped(on_terminal("run", path, *RUN))
