"""OpenAI's API for images, against the command."""

import base64
import io

import numpy as np
import pytest
from serving import Server
from tiny_flux import SIZE, photograph, read_png

GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"
TYPE = ["--type", "w4a8"]  # which no language model has
QUICK = {"prompt": "A fox", "size": SIZE, "num_inference_steps": 1}


@pytest.fixture(scope="module")
def painter(packdot, flux):
    options = ["--device", "cpu", "--queue", 1, "--name", "klein", *TYPE]
    with Server(packdot, flux.folder, *options) as server:
        yield server


def pictures_in(response):
    return [read_png(io.BytesIO(base64.b64decode(each.b64_json))) for each in response.data]


def test_generations(flux, painter, openai_for):
    client = openai_for(painter)
    assert [model.id for model in client.models.list()] == ["klein"]
    more = {"seed": 4, "num_inference_steps": 2, "guidance_scale": 2, "negative_prompt": "grey"}
    response = client.images.generate(model="klein", prompt="夜", size=SIZE, n=2, extra_body=more)
    flags = ["-p", "夜", "--size", SIZE, "--steps", 2, "--guidance", 2, "--negative-prompt", "grey"]
    assert [each.seed for each in response.data] == [4, 5]
    np.testing.assert_array_equal(
        pictures_in(response)[1], flux.picture(*flags, *TYPE, "--seed", 5)
    )


def test_edits_as_a_form_and_as_json(flux, painter, openai_for, tmp_path):
    paths = [tmp_path / "a.jpg", tmp_path / "b.png"]
    for seed, path in enumerate(paths):
        photograph(100, 70, seed).save(path)
    prompt, more = '123\r\n--"é"', {"seed": 1, "strength": 0.5}
    flags = ["-p", prompt, "--image", paths[0], "--image", paths[1], "--strength", 0.5, "--seed", 1]
    expected = flux.picture(*flags, *TYPE)
    response = openai_for(painter).images.edit(image=paths, prompt=prompt, extra_body=more)
    assert response.size == "96x64"
    np.testing.assert_array_equal(pictures_in(response)[0], expected)

    urls = ["data:image/png;base64," + base64.b64encode(p.read_bytes()).decode() for p in paths]
    images = [{"image_url": url} for url in urls]
    answer = painter.post(EDITS, images=images, prompt=prompt, response_format="url", **more)
    assert answer["data"][0]["url"] == "data:image/png;base64," + response.data[0].b64_json


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (GENERATIONS, {"size": "100x100"}, "multiples of 16"),
        (GENERATIONS, {"size": "large"}, "size must be"),
        (GENERATIONS, {"n": 11}, "n must be"),
        (GENERATIONS, {"num_inference_steps": 0}, "steps must be 1 to"),
        (GENERATIONS, {"negative_prompt": "a"}, "needs a guidance_scale"),
        (GENERATIONS, {"stream": True}, "stream is not supported"),
        (GENERATIONS, {"output_format": "webp"}, "output_format"),
        (GENERATIONS, {"prompt": None}, "prompt is missing"),
        (EDITS, {}, "needs an image"),
        (EDITS, {"mask": {"image_url": "a"}}, "mask is not supported"),
        (EDITS, {"images": [{"image_url": "a.png"}]}, "image 1: image_url must be a data: URL"),
        (EDITS, {"images": [{"image_url": "data:;base64,AAAA"}]}, "not PNG or JPEG"),
    ],
)
def test_refusals(painter, path, fields, message):
    status, answer = painter.ask(path, QUICK | fields)
    assert (status, message in answer["error"]["message"]) == (400, True), answer


def test_broken_forms_and_other_paths(painter):
    field = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\na'
    for kind, message in [("; boundary=b", "ends before its last boundary"), ("", "a boundary")]:
        status, answer = painter.ask(EDITS, field, Content_Type=f"multipart/form-data{kind}")
        assert (status, message in answer["error"]["message"]) == (400, True), answer
    assert painter.ask("/v1/chat/completions", {})[0] == 404
    assert painter.ask(GENERATIONS, QUICK | {"model": "other"})[0] == 404
    assert painter.ask(GENERATIONS, QUICK, Origin="http://localhost:1")[0] == 403


def test_the_queue_is_bounded_and_clients_may_leave(painter):
    endless = QUICK | {"num_inference_steps": 1000, "n": 10}
    with painter.send(endless, GENERATIONS):
        painter.wait_for("requests_running", 1)
        with painter.send(endless, GENERATIONS):
            painter.wait_for("requests_waiting", 1)
            assert painter.ask(GENERATIONS, QUICK)[0] == 429
        painter.wait_for("requests_waiting", 0)
    painter.wait_for("requests_running", 0)
    made = painter.metric("pictures_total")
    assert len(painter.post(GENERATIONS, **QUICK)["data"]) == 1
    assert painter.metric("pictures_total") == made + 1
    assert painter.ask("/health")[0] == 200
