"""Pictures with FLUX.2 klein."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._arrays import Array, check_optional, dtype_name, on_host, shape_of
from packdot._checkpoint import Path
from packdot._device import DeviceLike, device_in_use, own_device
from packdot._seed import checked_seed


class ImagePipeline:
    """From a prompt to a picture. docs/images.md explains the files and the types.

    Args:
        model: A diffusers folder or hub name; or the transformer alone, as a folder, a safetensors
            or GGUF file, or a bundle.
        vae: The VAE, if it is not the model's.
        text_encoder: Likewise. With False there is none, and `generate` needs a `context`.
        type: For the blocks: "w8a8", the default for floats, "bf16" for no quantisation, "w4a16",
            "w4a8", or a format.
        rotate: Spreads outliers with a Hadamard rotation before w8a8 rounds them.
        group: The weights that share a scale in q4_zp.
        force: Allows a 1-bit or ternary type that the weights were not trained for.
        text_type: For the text encoder. By default it follows `type`.
        text_layers: The layers after which the text encoder is read.
        text_tokens: A prompt is cut or padded to this many.
        text_cache: A folder that keeps the projections of prompts between runs.
    """

    def __init__(
        self,
        model: Path,
        *,
        vae: Path | None = None,
        text_encoder: Path | Literal[False] | None = None,
        type: str | None = None,
        device: DeviceLike = "auto",
        rotate: bool = False,
        group: int = 32,
        force: bool = False,
        text_type: str | None = None,
        text_layers: Iterable[int] = (9, 18, 27),
        text_tokens: int = 512,
        text_cache: Path | None = None,
    ) -> None:
        layers = list(text_layers)
        if text_encoder is False and (text_type or layers != [9, 18, 27] or text_tokens != 512):
            warnings.warn(
                "text_type, text_layers and text_tokens do nothing without a text encoder",
                stacklevel=2,
            )
        self.device = own_device(device)
        self._core = _core.ImagePipeline(
            _core.ImageModel.open(model, vae, text_encoder or None, text_encoder is not False),
            self.device._core,
            type or "",
            rotate,
            _core.QuantizeOptions(group, 0, False, force, [], None),
            text_type or "",
            layers,
            text_tokens,
            text_cache,
        )
        self.device = device_in_use(self.device, self._core.device_name)

    def generate(
        self,
        prompt: str | None = None,
        *,
        width: int = 1024,
        height: int = 1024,
        steps: int | None = None,
        seed: int | None = None,
        guidance: float | None = None,
        context: Array | None = None,
        noise: Array | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> npt.NDArray[np.uint8]:
        """A picture, as RGB [height, width, 3]. Each side is a multiple of 16.

        Args:
            steps: The default is 4, or 50 for the base model.
            seed: The default is random.
            guidance: The default is 1, or 4 for the base model.
            context: float32 [tokens, width], in place of the prompt.
            noise: float32 [128, height / 16, width / 16], in place of the seed.
            progress: Gets the steps done and their total. An exception from it cancels the call.
        """
        if (prompt is None) == (context is None):
            raise ValueError("give either a prompt or a context")
        check_optional("context", context, "tokens", self._core.context_width)
        check_optional("noise", noise, *self._core.noise_shape(width, height))
        context, noise = (None if each is None else on_host(each) for each in (context, noise))
        if seed is not None and noise is not None:
            warnings.warn("seed does nothing with noise", stacklevel=2)
        settings = (width, height, steps, checked_seed(seed) if noise is None else 0, guidance)
        return self._core.generate(prompt or "", context, *settings, noise, progress)


def write_png(path: Path, picture: Array, texts: Mapping[str, str] | None = None) -> None:
    """Writes uint8 [height, width, 3], whole or not at all, with `texts` as text chunks."""
    height, width, _ = shape_of("picture", picture, "height", "width", 3)
    if dtype_name(picture) != "uint8":
        raise TypeError(f"picture must be uint8, not {dtype_name(picture)}")
    _core.write_png(path, on_host(picture), width, height, list((texts or {}).items()))
