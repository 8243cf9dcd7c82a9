"""Hub names, against a mock server."""

import json
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mock_hub import REPOSITORY, empty_gguf, intercept
from tiny_folder import folder_files

WEIGHTS = "model.safetensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def cut(size):
    return lambda status, headers, body: (
        status,
        {**headers, "Content-Length": len(body)},
        body[:size],
    )


def fail_with(status, **headers):
    return lambda *answer: (status, headers, b"<html>")


def test_downloads_only_the_parts_of_a_pipeline_that_are_used(
    cache, flux, hub, packdot, refusal, tmp_path
):
    files = [path for path in flux.folder.rglob("*") if path.is_file()]
    hub.files = {str(path.relative_to(flux.folder)): path.read_bytes() for path in files}
    hub.files["single.safetensors"] = hub.files["vae/diffusion_pytorch_model.safetensors"] + b" "
    packdot("image", REPOSITORY, *flux.inputs, "-o", tmp_path / "a.png")
    assert [name.split("/")[0] for name, _ in hub.downloads()] == ["transformer", "vae"]
    packdot("image", REPOSITORY, "-p", "a", "--size", "16x16", "-o", tmp_path / "a.png")
    assert [name.split("/")[0] for name, _ in hub.downloads()[2:]] == ["text_encoder"]

    vae = ["--vae", REPOSITORY + ":single.safetensors"]
    result = packdot("image", REPOSITORY, *vae, *flux.inputs, "--only", "setup", status=1)
    assert "single.safetensors: bytes follow the last tensor" in result.stderr

    hub.commit, hub.requests = "d1" * 20, []
    hub.files = dict.fromkeys(hub.files, b"{}")
    hub.files["model_index.json"] = b'{"_class_name": "FluxPipeline"}'
    shutil.rmtree(cache)  # or else its revision would serve
    assert "FLUX.1" in refusal()
    assert hub.downloads() == []


def test_downloads_only_what_is_needed_and_missing(hub, locate, cache):
    needed = folder_files(shards=2) | {"generation_config.json": b"{}"}
    hub.files = needed | {"README.md": b"x", "onnx/model.safetensors": b"x", "m.gguf": b"x"}
    folder = locate()
    assert folder == cache / "models--someone--tiny/snapshots" / hub.commit
    assert contents(folder) == needed
    assert (folder / "config.json").readlink() == Path("../../blobs", hub.etag("config.json"))

    hub.requests.clear()
    assert locate() == folder
    assert len(hub.requests) == 1

    hub.commit = "d1" * 20
    hub.files["generation_config.json"] = b"{ }"
    assert (locate() / "generation_config.json").read_bytes() == b"{ }"
    assert hub.downloads() == []
    assert locate(HF_HUB_OFFLINE=1).name == hub.commit


def test_tokenize_needs_no_weights(packdot, hub, locate):
    def ids(**env):
        return packdot("tokenize", REPOSITORY, "-p", "aba", env=env).stdout

    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "ByteLevel"}}
    hub.files["tokenizer.json"] = json.dumps(tokenizer).encode()
    assert ids() == ids(HF_HUB_OFFLINE=1) == "2 0\n"
    assert hub.downloads() == []

    whole = locate()
    hub.commit = "d1" * 20
    assert ids() == "2 0\n"
    assert locate(HF_HUB_OFFLINE=1) == whole


def test_huggingface_hub_uses_our_cache(hub, locate, need, cache):
    library = need("huggingface_hub")
    folder = locate()
    path = library.hf_hub_download(REPOSITORY, WEIGHTS, cache_dir=cache, local_files_only=True)
    assert Path(path) == folder / WEIGHTS
    scan = library.scan_cache_dir(cache)
    assert not scan.warnings
    assert scan.size_on_disk == sum(map(len, hub.files.values()))


def test_we_use_the_cache_of_huggingface_hub(hub, locate, need, tmp_path):
    options = {"cache_dir": tmp_path / "elsewhere", "endpoint": hub.url, "token": False}
    paths = [need("huggingface_hub").hf_hub_download(REPOSITORY, f, **options) for f in hub.files]
    hub.requests.clear()
    for offline in [1, 0]:
        folder = locate(HF_HUB_CACHE=tmp_path / "elsewhere", HF_HUB_OFFLINE=offline)
        assert folder == Path(paths[0]).parent
    assert len(hub.requests) == 1


def test_the_cache_serves_when_the_hub_does_not(hub, locate, refusal):
    assert "HF_HUB_OFFLINE" in refusal(HF_HUB_OFFLINE="true")
    assert hub.requests == []
    folder = locate()
    hub.status = 503
    assert locate() == folder
    (folder / WEIGHTS).unlink()
    assert "from the cache alone: server error (HTTP 503" in refusal()


def test_a_silent_hub_is_given_up_on(hub, locate):
    folder = locate()
    hub.servers[0].shutdown()
    assert locate(HF_HUB_DOWNLOAD_TIMEOUT=1) == folder


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (404, "not found")]
)
def test_a_refusal_from_the_hub_is_explained(hub, refusal, cache, status, cause):
    hub.status = status
    message = refusal()
    assert all(word in message for word in [REPOSITORY, str(status), cause, "not a local path"])
    assert len(hub.requests) == 1
    assert not cache.exists()


def test_an_unsupported_model_is_refused_before_its_weights(hub, refusal):
    hub.files = folder_files(model_type="mamba")
    assert "mamba" in refusal()
    assert hub.downloads() == []


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, locate, cache, source):
    cache.parent.mkdir()
    (cache.parent / "token").write_text("from-file\n")
    locate(HF_TOKEN="from-variable" if source == "variable" else "")
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("hub", f"Bearer from-{source}"), ("storage", None)}


def test_passing_faults_are_retried_from_where_they_struck(hub, locate):
    hub.faults = [cut(1000), fail_with(503), fail_with(429, **{"Retry-After": 1}), cut(500)]
    start = time.monotonic()
    assert contents(locate()) == hub.files
    assert time.monotonic() - start > 1
    assert [first for _, first in hub.downloads()] == [0, 1000, 1000, 1000, 1500]


@pytest.mark.parametrize("part", ["/api/", f"/{WEIGHTS}"])
def test_the_hub_itself_is_asked_again(hub, locate, part):
    intercept(hub, part, (429, {}, b""), (502, {}, b"<html>"))
    assert contents(locate()) == hub.files


def test_a_list_of_files_that_breaks_off_is_fetched_afresh(hub, locate):
    intercept(hub, "/api/", (200, {"Content-Length": 1000}, b'{"sha": '))
    assert contents(locate()) == hub.files


def test_a_renamed_repository_is_followed(packdot, hub):
    usual = hub.answer
    hub.answer = lambda request: (
        (307, {"Location": request.path.replace("someone/old", REPOSITORY)}, b"")
        if "someone/old" in request.path
        else usual(request)
    )
    result = packdot("inspect", "someone/old", "--json", env={"HF_TOKEN": "secret"})
    assert contents(Path(json.loads(result.stdout)["path"])) == hub.files
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("hub", "Bearer secret"), ("storage", None)}


@pytest.mark.parametrize(
    ("fault", "times", "cause"),
    [
        (fail_with(401), 1, "access denied (HTTP 401"),
        (fail_with(404), 1, "not found (HTTP 404"),
        (fail_with(429, **{"Retry-After": 3600}), 1, "too many requests (HTTP 429"),
        (fail_with(302, Location=f"/{WEIGHTS}"), 10, "more than 10 redirects"),
        (fail_with(302, Location="file:///absent"), 1, "not a web address"),
        (lambda *answer: (404, {}, bytes(17 << 20)), 1, "refusal (HTTP 404) never ends"),
    ],
)
def test_a_refusal_of_one_file_names_it(hub, locate, refusal, fault, times, cause):
    hub.faults = [fault] * times
    message = refusal()
    assert f"cannot download {WEIGHTS}" in message and cause in message
    assert len(hub.downloads()) == times
    assert contents(locate()) == hub.files


def test_a_cached_model_opens_when_its_new_files_are_refused(hub, locate):
    folder = locate()
    # The hub lists a gated model for anyone, and refuses only its files.
    hub.commit = "d1" * 20
    intercept(hub, "/resolve/", (401, {}, b""))
    assert locate() == folder


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupted_update_keeps_the_old_model_and_resumes(packdot, hub, locate, cache, name):
    def interrupt(*answer):
        process.send_signal(signal.Signals[name])
        return 503, {}, b""

    old, folder = hub.files, locate()
    hub.commit, hub.files = "d1" * 20, old | {WEIGHTS: old[WEIGHTS][:-4] + bytes(4)}
    hub.faults = [cut(1000), interrupt]
    # A shell's background jobs, and so their children, start with SIGINT ignored.
    process = subprocess.Popen(
        [packdot.path, "inspect", REPOSITORY],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.wait() == -signal.Signals[name]
    assert not list(cache.glob(f"*/blobs/{hub.etag(WEIGHTS)}"))
    assert (locate(HF_HUB_OFFLINE=1), contents(folder)) == (folder, old)
    hub.requests.clear()
    assert contents(locate()) == hub.files
    assert hub.downloads() == [(WEIGHTS, 1000)]


def test_a_download_that_fills_the_disk_resumes(packdot, hub, locate, cache):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    message = packdot("inspect", REPOSITORY, status=1, preexec_fn=limit).stderr.splitlines()[-1]
    assert all(word in message for word in [WEIGHTS, "cannot write", "File too large"])
    assert not list(cache.glob(f"*/blobs/{hub.etag(WEIGHTS)}"))
    assert contents(locate()) == hub.files
    assert hub.downloads() == [(WEIGHTS, 0), (WEIGHTS, 50_000)]


def test_a_server_may_ignore_the_range(hub, locate):
    hub.faults = [cut(1000), lambda *answer: (200, {}, hub.files[WEIGHTS])]
    assert contents(locate()) == hub.files


@pytest.mark.parametrize("damaged", [False, True])
def test_a_later_run_resumes(hub, locate, refusal, cache, damaged):
    hub.faults = [cut(1000)] + [fail_with(500)] * 5
    assert "HTTP 500" in refusal()
    assert not list(cache.glob(f"*/snapshots/*/{WEIGHTS}"))
    assert "not in the cache" in refusal(HF_HUB_OFFLINE=1)
    (partial,) = cache.glob("*/blobs/*.incomplete")
    if damaged:
        partial.write_bytes(bytes(1000))
    hub.requests.clear()
    assert contents(locate()) == hub.files
    assert [first for _, first in hub.downloads()] == ([1000, 0] if damaged else [1000])
    assert not partial.exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda status, headers, body: (status, headers, body[:-1] + b"?"), "hash"),
        (lambda status, headers, body: (status, headers, body + b"?"), "size"),
        (lambda status, headers, body: (206, {"Content-Range": "bytes 5-9/10"}, body), "range"),
    ],
)
def test_wrong_bytes_never_enter_the_cache(hub, locate, refusal, cache, fault, cause):
    hub.faults = [fault]
    assert cause in refusal()
    assert not list(cache.glob(f"*/blobs/{hub.etag(WEIGHTS)}"))
    assert contents(locate()) == hub.files


def test_small_files_are_checked_too(hub, refusal):
    hub.etags["config.json"] = "0" * 40
    assert "config.json: the download is corrupt" in refusal()


def test_concurrent_runs_download_once(hub, locate):
    hub.faults = [lambda *answer: time.sleep(0.5) or answer]
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(locate, [""] * 4))
    assert contents(folder) == hub.files
    assert hub.downloads() == [(WEIGHTS, 0)]


def test_a_type_picks_a_gguf_file(hub, locate, refusal):
    assert "--type" in refusal(":Q4_K_M")
    singles = ["m-Q4_K_M", "mmproj-F16", "m.BF16", "m.f16", "m-Q6_K_L", "a b#-Q2_K", "m-Q2_K"]
    parts = [f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf" for part in [1, 2]]
    hub.files = {f"{name}.gguf": empty_gguf() + name.encode() for name in singles}
    hub.files |= {name: empty_gguf(part, 2) for part, name in enumerate(parts)}

    assert locate(":q6_k").match(parts[0])
    assert hub.downloads() == [(name, 0) for name in parts]
    assert locate(":Q6_K", HF_HUB_OFFLINE=1).match(parts[0])
    assert locate(":F16").name == "m.f16.gguf"
    assert locate().name == "m-Q4_K_M.gguf"
    assert locate(":a b#-Q2_K.gguf").name == "a b#-Q2_K.gguf"
    assert "more than one" in refusal(":Q2_K")
    assert "m-Q4_K_M.gguf" in refusal(":Q4_K")


@pytest.mark.parametrize("field", ["file", "absolute file", "etag", "commit"])
def test_names_from_the_server_stay_in_the_cache(hub, refusal, tmp_path, field):
    outside = "../../../../../escaped.gguf"
    name = {"file": outside, "absolute file": f"{tmp_path}/escaped.gguf"}.get(field, "m.gguf")
    hub.files = {name: empty_gguf()}
    if field == "etag":
        hub.etags[name] = outside[3:]
    if field == "commit":
        hub.commit = outside[3:]
    assert field.split()[-1] in refusal()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["m.gguf", "models/m.gguf", "./a/b", "../b", "a/b/c", "model", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(packdot, hub, tmp_path, name):
    assert f"{name}: no such file" in packdot.refusal("inspect", name, cwd=tmp_path)
    assert hub.requests == []


def test_a_shard_index_cannot_name_a_file_outside_the_cache(hub, refusal):
    outside = "../../../../../escaped.safetensors"
    index = json.dumps({"weight_map": {"a": outside}}).encode()
    hub.files = folder_files(shards=2) | {f"{WEIGHTS}.index.json": index, outside: b"x"}
    assert f"'{outside}', which is not a file beside it" in refusal()
    assert hub.downloads() == []
