"""Models from a URL or a hub name, against a mock on loopback."""

import pytest
from mock_hub import REPOSITORY, MockHub

DATA = bytes(range(251)) * 4000
HALF = len(DATA) // 2
READ = """const warnings = [], stages = [];
const stopper = new AbortController();
const handlers = {
  onWarning: (warning) => warnings.push(warning),
  onProgress: (at) => stages.push(at) && at.done === arguments[1].stopAt && stopper.abort(),
  signal: stopper.signal,
};
try {
  const files = {};
  for (const file of await packdot.download(arguments[0], { ...arguments[1], ...handlers })) {
    files[file.name] = (await file.bytes()).toHex();
  }
  return { files, warnings, stages };
} catch (error) {
  return { error: error.message };
}"""


@pytest.fixture
def hub():
    server = MockHub()
    yield server
    server.close()


@pytest.fixture
def page(open_page, hub):
    page = open_page("chat", "reference", hub.url)
    yield page
    page.script("await packdot.clearDownloads();")


@pytest.fixture
def download(page, hub):
    return lambda source, **options: page.script(READ, source, {"hub": hub.url, **options})


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def cut_off(status, headers, body):
    return status, {**headers, "Content-Length": len(body)}, body[: len(body) // 2]


def stalled(status, headers, body):
    return cut_off(status, {**headers, "X-Stall": 1}, body)


def tagged(etag):
    return lambda status, headers, body: (status, {**headers, "ETag": etag}, body)


def test_the_page_loads_a_hub_name_and_clears_it(page, open_page, hub, write_model, answer_of):
    folder = write_model(shards=2)
    hub.files = files_in(folder) | {"onnx/model.safetensors": b"unused"}
    page.load(address=REPOSITORY)
    assert f"Downloading {REPOSITORY}" in "".join(page.statuses())
    assert len(hub.downloads()) == 2

    page = open_page("chat", "reference", hub.url)
    hub.commit = "c1" * 20  # with the same files
    page.load(address=REPOSITORY)
    page.run(prompt="Hi", temperature=0, maxTokens=8)
    assert page.text(".assistant") == answer_of(folder, "Hi", 8)
    assert len(hub.downloads()) == 2

    line = page.driver.find_element("id", "downloads")
    assert "MB" in line.text
    line.find_element("tag name", "button").click()
    page.wait(lambda: not line.is_displayed())
    page.load(address=REPOSITORY)
    assert len(hub.downloads()) == 4


def test_a_pipeline_comes_without_its_single_file(open_page, page, hub, flux):
    hub.files = files_in(flux.folder) | {"klein.safetensors": b"unused"}
    picture = open_page("picture", "reference", hub.url)
    picture.load(address=REPOSITORY, textTokens=40)
    picture.run(prompt="A fox", width=16, height=16, steps=1)
    assert {name.split("/")[0] for name, _ in hub.downloads()} == {
        "transformer",
        "vae",
        "text_encoder",
    }


def test_a_download_goes_on_where_it_broke(hub, download):
    hub.files = {"m.gguf": DATA}
    hub.faults = [stalled, lambda *_: (503, {}, b""), cut_off]
    assert "abort" in download(REPOSITORY, stopAt=HALF)["error"]
    assert "status 503" in download(REPOSITORY)["error"]
    result = download(REPOSITORY, token="secret")
    assert result["files"] == {"m.gguf": DATA.hex()}
    # Of a connection that breaks, the browser may drop the last bytes.
    *starts, last = (start for _, start in hub.downloads())
    assert (starts, last >= HALF) == ([0, HALF, HALF], True)
    assert result["stages"][-1]["done"] == result["stages"][-1]["total"] == len(DATA)
    assert {(r.server, r.authorization) for r in hub.requests[-4:] if r.method == "GET"} == {
        ("hub", "Bearer secret"),
        ("storage", None),
    }

    hub.files["m.gguf"] = DATA[::-1]
    hub.faults = [lambda status, headers, body: (status, headers, body[:-1])]
    assert f"the hub lists {len(DATA)}" in download(REPOSITORY)["error"]
    assert download(REPOSITORY)["files"] == {"m.gguf": DATA[::-1].hex()}
    hub.close()
    offline = download(REPOSITORY)
    assert offline["files"] == {"m.gguf": DATA[::-1].hex()}
    assert "using the copy in the cache" in offline["warnings"][0]


def test_a_url_is_never_a_mix_of_two_versions(hub, download):
    url = f"{hub.storage_url}/m.gguf"
    hub.files = {"m.gguf": DATA}
    hub.faults = [stalled]
    assert "abort" in download(url, stopAt=HALF)["error"]
    assert download(url)["files"] == {"m.gguf": DATA.hex()}
    assert hub.downloads()[-1] == ("m.gguf", HALF)

    hub.faults = [lambda *answer: stalled(*tagged('"old"')(*answer))]
    assert "abort" in download(url, stopAt=HALF)["error"]
    hub.files["m.gguf"] = DATA[::-1]
    hub.faults = [tagged('"new"')] * 3
    assert download(url)["files"] == {"m.gguf": DATA[::-1].hex()}
    kept = download(url)
    assert (kept["files"], kept["stages"]) == ({"m.gguf": DATA[::-1].hex()}, [])

    for data in (DATA, DATA[::-1]):  # nothing tells these apart
        hub.files["m.gguf"] = data
        hub.faults = [lambda status, _, body: (status, {}, body)]
        assert download(url)["files"] == {"m.gguf": data.hex()}


def test_the_choice_of_a_gguf_file(hub, download):
    parts = [f"m-Q6_K-0000{i}-of-00002.gguf" for i in (1, 2)]
    names = ["m-Q4_K_M.gguf", "m-Q6_K_L.gguf", "mmproj-Q4_K_M.gguf", *(f"big/{p}" for p in parts)]
    hub.files = dict.fromkeys(names, b"GGUF")
    assert list(download(REPOSITORY)["files"]) == ["m-Q4_K_M.gguf"]
    assert sorted(download(f"{REPOSITORY}:q6_k")["files"]) == parts
    assert "name one of m-Q4_K_M.gguf, " in download(f"{REPOSITORY}:F16")["error"]
    assert "status 404" in download("someone/else")["error"]
