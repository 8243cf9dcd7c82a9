"""Pictures with FLUX.2 klein."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Literal, Unpack

import numpy as np

from packdot import _core
from packdot._adapters import Loras, scaled
from packdot._arrays import Array
from packdot._checkpoint import Path
from packdot._denoising import Denoised, DenoiseOptions, Denoising, Floats, checked_latent, text_of
from packdot._device import DeviceLike, device_in_use, own_device
from packdot._picture import Picture, PictureLike, pixels_of


class ImagePipeline:
    """From a prompt to a picture. docs/images.md explains the files and the types.

    Args:
        model: A diffusers folder or hub name; or the transformer alone, as a folder, a safetensors
            or GGUF file, or a bundle.
        vae: The VAE, if it is not the model's.
        text_encoder: Likewise. With False there is none, and `generate` needs a `context`.
        tokenizer: For a text encoder that has none, such as ComfyUI's single file.
        loras: Files to merge into the transformer, or a mapping from each to its factor.
        type: For the blocks: "w8a8", the default for floats, "bf16" for no quantisation, "w4a16",
            "w4a8", or a format.
        linears: Types for groups of linears, as in {"single_qkv": "w4a8"}.
        rotate: Spreads outliers with a Hadamard rotation before w8a8 rounds them.
        group: The weights that share a scale in q4_zp.
        force: Allows a 1-bit or ternary type that the weights were not trained for.
        text_type: For the text encoder. By default it follows `type`.
        text_layers: The layers after which the text encoder is read.
        text_tokens: A prompt is cut or padded to this many.
        text_cache: A folder that keeps the projections of prompts between runs.
        vae_tile: Larger pictures than this square go through the VAE in strips.
    """

    def __init__(
        self,
        model: Path,
        *,
        vae: Path | None = None,
        text_encoder: Path | Literal[False] | None = None,
        tokenizer: Path | None = None,
        loras: Loras = (),
        type: str | None = None,
        linears: Mapping[str, str] | None = None,
        device: DeviceLike = "auto",
        rotate: bool = False,
        group: int = 32,
        force: bool = False,
        text_type: str | None = None,
        text_layers: Iterable[int] = (9, 18, 27),
        text_tokens: int = 512,
        text_cache: Path | None = None,
        vae_tile: int = 1536,
    ) -> None:
        layers = list(text_layers)
        if text_encoder is False and (text_type or layers != [9, 18, 27] or text_tokens != 512):
            warnings.warn(
                "text_type, text_layers and text_tokens do nothing without a text encoder",
                stacklevel=2,
            )
        self.device = own_device(device)
        self._core = _core.ImagePipeline(
            _core.ImageModel.open(
                model,
                vae,
                text_encoder or None,
                text_encoder is not False,
                tokenizer,
                scaled(loras),
            ),
            self.device._core,
            type or "",
            list((linears or {}).items()),
            rotate,
            _core.QuantizeOptions(group, 0, False, force, [], None),
            text_type or "",
            layers,
            text_tokens,
            text_cache,
            vae_tile,
        )
        self.device = device_in_use(self.device, self._core.device_name)

    def generate(
        self,
        prompt: str | None = None,
        *,
        count: int | None = None,
        **options: Unpack[DenoiseOptions],
    ) -> Picture:
        """A picture, as RGB [height, width, 3]. It takes the options of `denoise`.

        With a `count` it gives [count, height, width, 3], where each picture has the next seed.
        """
        if count is not None and (count < 1 or (count > 1 and options.get("noise") is not None)):
            raise ValueError(f"count must be at least 1, and just 1 with noise, not {count}")
        denoising = Denoising(self._core, prompt, options)
        pictures = [self.decode(denoising.run().latent) for _ in range(count or 1)]
        return pictures[0] if count is None else np.stack(pictures)

    def denoise(self, prompt: str | None = None, **options: Unpack[DenoiseOptions]) -> Denoised:
        """A latent for `decode`, with a report. Latents are float32 [height / 16, width / 16, 128].

        Args:
            width, height: Multiples of 16; by default those of `start` or the first image, or 1024.
            steps: The default is 4, or 50 for the base model.
            times: Falling from at most 1 to at least 0, in place of the steps.
            seed: The default is random.
            guidance: The default is 1, or 4 for the base model.
            negative_prompt: What guidance leads away from.
            context: float32 [tokens, width], in place of the prompt.
            noise: float32 [128, height / 16, width / 16], in place of the seed.
            images: One or several pictures to edit or refer to: PNG or JPEG files or their bytes,
                uint8 arrays, or Pillow's images.
            references: Latents to refer to. They come before the images.
            start: A latent to add noise to.
            strength: The share of the steps to run on `start`, or else on the first image.
            reuse, ab2, skip, tail_delta: The approximations of docs/images.md. `ab2` is its factor,
                and the last two are (step, block).
            double_blocks, single_blocks: Runs only this many.
            profile: "phases" or "fine" waits for each phase, and reports its time.
            progress: Gets the steps done and their total. An exception from it cancels the call.
        """
        return Denoising(self._core, prompt, options).run()

    def encode(self, picture: PictureLike) -> Floats:
        """The latent of a picture whose sides are multiples of 16."""
        return self._core.encode(pixels_of(picture))

    def decode(self, latent: Array) -> Picture:
        return self._core.decode(checked_latent(self._core, "latent", latent))

    def predict(
        self,
        prompt: str | None = None,
        *,
        latent: Array,
        time: float,
        context: Array | None = None,
        references: Iterable[Array] = (),
    ) -> Floats:
        """One evaluation, for a sampler of your own: the velocity of `latent` at `time`."""
        core = self._core
        others = [checked_latent(core, "a reference", each) for each in references]
        text = text_of(core, prompt, context)
        return core.predict(text, checked_latent(core, "latent", latent), time, others)

    def inspect(
        self, prompt: str | None = None, *, stop_after: str, **options: Unpack[DenoiseOptions]
    ) -> tuple[Floats, Floats]:
        """The rows of the text and of the picture inside the first step, each [tokens, width].

        `stop_after` is a name from docs/images.md, such as "double_block_0".
        """
        denoising = Denoising(self._core, prompt, options)
        return self._core.inspect(denoising.text, denoising.grid, denoising.options, stop_after)
