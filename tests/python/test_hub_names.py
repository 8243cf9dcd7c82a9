"""A hub name means the same weights through outages, updates and other programs' downloads."""

import fcntl
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from mock_hub import REPOSITORY, empty_gguf, intercept
from tiny_chat import Gguf, inspect, write_chat_folder
from tiny_folder import folder_files

WEIGHTS = "model.safetensors"
NEWER = "d1" * 20


def ggufs(*names):
    return {f"{name}.gguf": empty_gguf() + name.encode() for name in names}


def test_an_outage_does_not_swap_the_type(hub, locate, refusal):
    hub.files = ggufs("m-Q4_K_M", "m-Q1_0")
    small = locate(":Q1_0")
    hub.status = 503
    assert "Q4_K_M" in refusal()
    assert "Q4_K_M" in refusal(HF_HUB_OFFLINE=1)
    assert locate(":Q1_0") == small


def test_the_only_file_serves_offline_too(hub, locate):
    hub.files = ggufs("m-Q8_0")
    assert locate() == locate(HF_HUB_OFFLINE=1)


def test_a_new_revision_hides_nothing_that_is_cached(hub, locate):
    hub.files = ggufs("m-Q4_K_M", "m-Q1_0")
    usual = locate()
    hub.commit = NEWER
    assert locate(":Q1_0").parent.name == NEWER
    assert locate(HF_HUB_OFFLINE=1).read_bytes() == usual.read_bytes()


@pytest.mark.parametrize(
    "files",
    [folder_files(model_type="mamba"), folder_files() | {WEIGHTS: b"broken"}, {"README.md": b""}],
)
def test_a_failed_update_falls_back_and_says_so(packdot, hub, locate, files):
    folder = locate()
    hub.commit, hub.files = NEWER, files
    result = packdot("inspect", REPOSITORY, "--json")
    assert json.loads(result.stdout)["path"] == str(folder)
    assert "using revision c0c0c0c0 from the cache" in result.stderr
    assert locate(HF_HUB_OFFLINE=1) == folder


def test_a_pipeline_turns_only_when_all_its_parts_are_there(flux, hub, packdot, tmp_path):
    def latent(**env):
        result = packdot(
            "image", REPOSITORY, *flux.inputs, "--steps", 1, "--latent", tmp_path / "a.npy", env=env
        )
        return np.load(tmp_path / "a.npy"), result.stderr

    files = [path for path in flux.folder.rglob("*") if path.is_file()]
    hub.files = {str(path.relative_to(flux.folder)): path.read_bytes() for path in files}
    old, _ = latent()
    hub.commit = NEWER
    for part in ["transformer", "vae"]:
        name = f"{part}/diffusion_pytorch_model.safetensors"
        hub.files[name] = hub.files[name][:-4096] + bytes(4096)
    hub.faults = [lambda *answer: answer, lambda *answer: (403, {}, b"")]
    again, log = latent()
    assert "from the cache" in log
    assert np.array_equal(again, old)
    assert np.array_equal(latent(HF_HUB_OFFLINE=1)[0], old)
    assert not np.array_equal(latent()[0], old)


def test_an_expired_token_is_dropped(packdot, hub):
    usual = hub.answer
    hub.answer = lambda request: (401, {}, b"") if request.authorization else usual(request)
    assert (
        "refuses the Hugging Face token"
        in packdot("inspect", REPOSITORY, env={"HF_TOKEN": "old"}).stderr
    )
    assert sum(request.authorization is not None for request in hub.requests) == 1


def test_the_hubs_own_reason_is_shown(hub, refusal):
    intercept(hub, "/api/", (403, {"X-Error-Message": "Ask the owner for access"}, b""))
    assert "Ask the owner for access" in refusal()


def test_a_rate_limit_is_waited_out_or_named(hub, locate, refusal):
    intercept(hub, "/api/", (429, {"RateLimit": '"api";r=0;t=4000'}, b""))
    assert "4000 s" in refusal()
    intercept(hub, "/api/", (429, {"RateLimit": '"api";r=0;t=2'}, b""))
    start = time.monotonic()
    locate()
    assert time.monotonic() - start > 2


def test_helper_files_are_not_models(hub, locate, refusal):
    hub.files = ggufs("imatrix", "mtp-m-Q4_K_M", "m-draft-Q4_K_M", "MTP/m-Q8_0", "m-Q4_K_M")
    assert locate().name == locate(":Q4_K_M").name == "m-Q4_K_M.gguf"
    assert "no GGUF file has Q8_0" in refusal(":Q8_0")


def test_an_unsupported_gguf_is_refused_from_its_header(packdot, hub, cache, tmp_path):
    model = Gguf.convert(packdot, write_chat_folder(tmp_path / "model"))
    bulk = {"bulk": np.zeros((1024, 8192), np.float32)}
    (path,) = model.write(tmp_path / "m.gguf", {"llama.expert_count": (8, "UINT32")}, bulk)
    hub.files = {"m.gguf": path.read_bytes()}
    assert "expert_count" in packdot("run", REPOSITORY, "-p", "a", status=1).stderr
    assert sum(blob.stat().st_size for blob in cache.glob("*/blobs/*")) < path.stat().st_size / 4


def test_a_conversion_keeps_the_name_and_the_licence(packdot, hub, tmp_path):
    hub.files["README.md"] = b"---\nlicense: apache-2.0\n---\n"
    packdot("quantize", REPOSITORY, tmp_path / "m.gguf", "--type", "q8_0")
    metadata, _ = inspect(packdot, tmp_path / "m.gguf")
    assert (metadata["general.name"], metadata["general.license"]) == ("tiny", "apache-2.0")


def test_no_output_reaches_the_cache_through_a_link(packdot, hub, locate, tmp_path):
    weights = locate() / WEIGHTS
    (tmp_path / "link.gguf").symlink_to(weights)
    for model in [REPOSITORY, write_chat_folder(tmp_path / "other")]:
        assert "will not overwrite" in packdot.refusal(
            "quantize", model, tmp_path / "link.gguf", "--type", "f16"
        )
    assert weights.read_bytes() == hub.files[WEIGHTS]


def test_ctrl_c_ends_the_wait_for_another_download(hub, cache, pytestconfig):
    lock = cache / f".locks/models--someone--tiny/{hub.etag(WEIGHTS)}.lock"
    lock.parent.mkdir(parents=True)
    code = (
        "import packdot, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"packdot.Checkpoint({REPOSITORY!r})"
    )
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=pytestconfig.rootpath / "build/python",
            stderr=subprocess.PIPE,
        )
        try:
            while process.poll() is None and not any(WEIGHTS in r.path for r in hub.requests):
                time.sleep(0.05)
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert hub.downloads() == []
