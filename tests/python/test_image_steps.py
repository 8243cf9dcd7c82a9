"""Each approximation, type and stopping place against its formula, over diffusers' blocks."""

import copy
import json

import numpy as np
import pytest
from tiny_flux import TEXT_TOKENS, WIDTH, distance

TIMES = [1, 0.9, 0.75, 0.55, 0.3, 0]
EXACT = ["--type", "bf16", "--times", ",".join(map(str, TIMES))]
# Keys and values are rounded to f16.
CLOSE = 1e-3


def denoise(flux, period=1, beta=0.0, skip=None, tail=None):
    model = copy.deepcopy(flux.pipeline.transformer)
    seen = {}

    def hook(block):
        def replace(_, inputs, keywords, output):
            seen[block] = output
            step, last = seen["step"], block == len(model.single_transformer_blocks) - 1
            if tail and step >= tail[0]:
                return seen[tail[1] - 1] + seen["delta"] if last else None
            if skip and step >= skip[0]:
                return keywords["hidden_states"] if block >= skip[1] else None
            if tail and last:
                seen["delta"] = output - seen[tail[1] - 1]
            return None

        return replace

    for block, module in enumerate(model.single_transformer_blocks):
        module.register_forward_hook(hook(block), with_kwargs=True)
    x, previous, steps = flux.start(), None, np.diff(TIMES)
    for step in range(0, len(steps), period):
        seen["step"] = step
        v = flux.predict(x, TIMES[step], model)
        later = v if previous is None else v + beta * (v - previous)
        x = x + steps[step] * v + steps[step + 1 : step + period].sum() * later
        previous = v
    return x


@pytest.mark.parametrize(
    ("arguments", "formula", "counts"),
    [
        ("--reuse 2", {"period": 2}, (2, 0, 0)),
        ("--reuse 9", {"period": 9}, (4, 0, 0)),
        ("--reuse 2 --ab2", {"period": 2, "beta": 0.5}, (2, 0, 0)),
        ("--reuse 3 --ab2-beta 0.8", {"period": 3, "beta": 0.8}, (3, 0, 0)),
        ("--skip 2,1", {"skip": (2, 1)}, (0, 9, 0)),
        ("--skip 4,0", {"skip": (4, 0)}, (0, 4, 0)),
        ("--tail-delta 2,1", {"tail": (2, 1)}, (0, 0, 9)),
        ("--tail-delta 3,2 --skip 1,3", {"tail": (3, 2), "skip": (1, 3)}, (0, 2, 4)),
        ("--tail-delta 1,3 --skip 2,1", {"tail": (1, 3), "skip": (2, 1)}, (0, 0, 4)),
        ("--tail-delta 3,1 --reuse 2 --ab2", {"tail": (3, 1), "period": 2, "beta": 0.5}, (2, 0, 3)),
    ],
)
def test_approximations(flux, arguments, formula, counts):
    expected = denoise(flux, **formula)
    assert distance(denoise(flux), expected) > 10 * CLOSE
    for profile in ([], ["--profile"]):
        ours, report = flux.latent(*EXACT, *arguments.split(), *profile)
        assert distance(ours, expected) < CLOSE
        assert (
            report["reused_steps"],
            report["skipped_blocks"],
            report["replaced_blocks"],
        ) == counts


def test_only_the_first_blocks(flux):
    model = copy.deepcopy(flux.pipeline.transformer)
    del model.transformer_blocks[1:], model.single_transformer_blocks[2:]
    ours, _ = flux.latent(
        "--type", "bf16", "--steps", 1, "--double-blocks", 1, "--single-blocks", 2
    )
    assert distance(ours, flux.one_step(model)) < CLOSE


def test_stopping_after_each_place(flux):
    model = copy.deepcopy(flux.pipeline.transformer)
    expected = {}

    def keep(name, pick):
        return lambda _, inputs, output: expected.__setitem__(name, pick(inputs, output)[0].numpy())

    def part(name, stream):
        return keep((name, stream), lambda inputs, _: inputs[0])

    first = model.transformer_blocks[0]
    first.norm1_context.register_forward_hook(part("input_projection", "text"))
    first.norm1.register_forward_hook(part("input_projection", "image"))
    for i, block in enumerate(model.transformer_blocks):
        block.norm2_context.register_forward_hook(part(f"double_block_{i}_attn", "text"))
        block.norm2.register_forward_hook(part(f"double_block_{i}_attn", "image"))
        block.register_forward_hook(
            keep(f"double_block_{i}", lambda _, out: flux.torch.cat(out, 1))
        )
    for i, block in enumerate(model.single_transformer_blocks):
        block.attn.to_out.register_forward_hook(
            keep(f"single_block_{i}_attn", lambda inputs, _: inputs[0][..., :WIDTH])
        )
        block.register_forward_hook(keep(f"single_block_{i}", lambda _, out: out))
    flux.predict(flux.start(), 1, model)
    expected["double_blocks"] = expected["double_block_1"]
    for name in [key for key in expected if isinstance(key, str)]:
        expected[name, "text"], expected[name, "image"] = np.split(
            expected.pop(name), [TEXT_TOKENS]
        )

    assert len(expected) == 2 * 14
    for (name, stream), rows in expected.items():
        stop = ["--stop-after", name, "--text-values", 1000, "--json"]
        ours = json.loads(flux.packdot("image", flux.folder, *flux.inputs, *EXACT, *stop).stdout)[
            stream
        ]
        values = rows.flatten()[: 1000 if stream == "text" else None]
        assert (ours["shape"], ours["finite"], ours["non_finite"]) == (
            list(rows.shape),
            len(values),
            0,
        )
        # The attention's output shows the rounding of its values undiluted.
        assert distance(np.array(ours["values"]), values) < 3 * CLOSE, name
        statistics = [ours[key] for key in ("min", "max", "mean", "deviation")]
        assert statistics == pytest.approx(
            [f(ours["values"]) for f in (np.min, np.max, np.mean, np.std)]
        )


@pytest.mark.parametrize(
    ("option", "singles"),
    [
        ("--profile", ["single_blocks"]),
        ("--profile-fine", ["single_linear1", "single_attention", "single_mlp"]),
    ],
)
def test_the_profile(flux, option, singles):
    latent, report = flux.latent(option)
    assert list(report["phases"]) == ["time_input", "double_blocks", *singles, "final_update"]
    assert 0 < sum(report["phases"].values()) <= report["milliseconds"]["total_steps"]
    assert report["finite_values"] == latent.size
    assert report["largest_magnitude"] == np.abs(latent).max()
    assert np.array_equal(latent, flux.latent()[0])


def test_rotation_rescues_w8a8_from_outlier_channels(flux, tmp_path):
    model = copy.deepcopy(flux.pipeline.transformer)
    # One channel is shifted to about 100, and matters no more than before. In rows of 128, that
    # leaves a rotation at most a factor of 3.5 to gain.
    shift = model.single_stream_modulation.linear.weight
    shift[5] *= (
        100
        / model.single_stream_modulation(
            model.time_guidance_embed(flux.torch.tensor([1000.0]), None)
        )[0, 5]
    )
    for block in model.single_transformer_blocks:
        block.attn.to_qkv_mlp_proj.weight[:, 5] /= 100
    model.save_pretrained(tmp_path)
    exact = flux.one_step(model)
    types = ["--steps", 1, "--type", "bf16", "--linears", "single_qkv=w8a8,single_mlp=w8a8"]
    plain = np.std(flux.latent(*types, model=tmp_path)[0] - exact)
    rotated = np.std(flux.latent(*types, "--rotate", model=tmp_path)[0] - exact)
    assert rotated < plain / 2


@pytest.mark.parametrize("types", ["bf16", "w8a8", "w4a16", "w4a8", "w4a8_row", "q4_k"])
def test_channels_at_1e5_stay_finite(flux, tmp_path, types):
    model = copy.deepcopy(flux.pipeline.transformer)
    model.x_embedder.weight[[3, 77]] *= 2e5
    model.context_embedder.weight[9] *= 2e5
    model.single_transformer_blocks[1].attn.to_qkv_mlp_proj.weight[2 * WIDTH + 1] *= 1e5
    model.save_pretrained(tmp_path)
    stop = ["--vae", flux.folder / "vae", "--stop-after", "single_block_3", "--json"]
    for device in ("cpu", "auto"):
        options = ["--type", types, "--device", device]
        stopped = json.loads(flux.packdot("image", tmp_path, *flux.inputs, *stop, *options).stdout)
        assert stopped["image"]["max"] > 1e5 and stopped["image"]["non_finite"] == 0
        assert np.isfinite(flux.latent(*options, model=tmp_path)[0]).all()
