"""The settings and the result of denoising."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._arrays import Array, any_shape, on_host, shape_of
from packdot._picture import PictureLike, pixels_of
from packdot._seed import checked_seed

Floats: TypeAlias = npt.NDArray[np.float32]
_PROFILES = (None, "phases", "fine")


class DenoiseOptions(TypedDict, total=False):
    """ImagePipeline.denoise explains them."""

    width: int | None
    height: int | None
    steps: int | None
    times: Iterable[float] | None
    seed: int | None
    guidance: float | None
    negative_prompt: str | None
    context: Array | None
    noise: Array | None
    images: PictureLike | list[PictureLike] | tuple[PictureLike, ...] | None
    references: Iterable[Array]
    start: Array | None
    strength: float | None
    reuse: int
    ab2: float
    skip: tuple[int, int] | None
    tail_delta: tuple[int, int] | None
    double_blocks: int | None
    single_blocks: int | None
    profile: Literal["phases", "fine"] | None
    progress: Callable[[int, int], object] | None


@dataclass(frozen=True)
class Denoised:
    """A latent, and how it was made.

    Attributes:
        latent: float32 [height / 16, width / 16, 128].
        seed: None if the noise was given.
        milliseconds: Of load, setup, text, total_steps, median_step and read_back.
        phases: With a profile, their milliseconds, summed over the steps.
        text_source: Where the prompt's projection came from: "memory", "disk" or "computed".
        reused_steps: This and the next two count what the approximations left out.
    """

    latent: Floats
    seed: int | None
    milliseconds: dict[str, float]
    phases: dict[str, float]
    text_source: str
    reused_steps: int
    skipped_blocks: int
    replaced_blocks: int


def denoise_schedule(width: int, height: int, steps: int = 4) -> list[float]:
    """The model's own times for a picture of this size: steps + 1 of them, from 1 to 0."""
    return _core.denoise_schedule((width // 16) * (height // 16), steps)


def checked_latent(pipeline: _core.ImagePipeline, name: str, latent: Array) -> Array:
    shape_of(name, latent, "rows", "columns", pipeline.latent_channels)
    return on_host(latent)


def text_of(pipeline: _core.ImagePipeline, prompt: str | None, context: Array | None) -> _core.Text:
    if context is None and prompt is not None:
        return pipeline.text(prompt)
    if context is None or prompt is not None:
        raise ValueError("give either a prompt or a context")
    shape_of("context", context, "tokens", pipeline.context_width)
    return _core.Text.of_context(on_host(context))


class Denoising:
    """One call's text and options, checked, and with its pictures encoded."""

    def __init__(
        self, pipeline: _core.ImagePipeline, prompt: str | None, given: DenoiseOptions
    ) -> None:
        if unknown := given.keys() - DenoiseOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._pipeline = pipeline
        self.text = text_of(pipeline, prompt, given.get("context"))
        self.options = _step_options(given)
        edit = _edit_of(given)
        self.grid = pipeline.grid(*edit.size)
        self._add_arrays(given)
        pipeline.complete(edit, given.get("negative_prompt") or "", self.options)

    def _add_arrays(self, given: DenoiseOptions) -> None:
        channels = self._pipeline.latent_channels
        noise, start, strength = given.get("noise"), given.get("start"), given.get("strength")
        self.seed = checked_seed(given.get("seed")) if noise is None else None
        if noise is not None:
            shape_of("noise", noise, channels, *self.grid)
            self.options.set_noise(on_host(noise))
            if given.get("seed") is not None:
                warnings.warn("seed does nothing with noise", stacklevel=4)
        if start is not None:
            if strength is None:
                raise ValueError("start needs a strength")
            shape_of("start", start, *self.grid, channels)
            self.options.set_start(on_host(start), strength)
        for reference in given.get("references", ()):
            self.options.add_reference(checked_latent(self._pipeline, "a reference", reference))
        self.options.seed = self.seed or 0

    def run(self) -> Denoised:
        """Each call takes the next seed."""
        latent, report = self._pipeline.denoise(self.text, self.grid, self.options)
        result = Denoised(latent, self.seed, **report)
        if self.seed is not None:
            self.options.seed = self.seed = (self.seed + 1) % 2**64
        return result


def _step_options(given: DenoiseOptions) -> _core.DenoiseOptions:
    times, profile = given.get("times"), given.get("profile")
    own_times = [] if times is None else [float(time) for time in times]
    if times is not None and (given.get("steps") is not None or not own_times):
        raise ValueError("give either steps or at least two times")
    if profile not in _PROFILES:
        raise ValueError(f'profile must be "phases" or "fine", not {profile!r}')
    return _core.DenoiseOptions(
        given.get("steps"),
        own_times,
        given.get("guidance"),
        given.get("reuse", 1),
        given.get("ab2", 0.0),
        given.get("skip"),
        given.get("tail_delta"),
        given.get("double_blocks"),
        given.get("single_blocks"),
        _PROFILES.index(profile),
        given.get("progress"),
    )


def _edit_of(given: DenoiseOptions) -> _core.Edit:
    width, height, start = given.get("width"), given.get("height"), given.get("start")
    if start is not None and len(shape := any_shape("start", start)) == 3:
        width, height = width or 16 * shape[1], height or 16 * shape[0]
    edit = _core.Edit(width, height, given.get("strength") if start is None else None)
    images = given.get("images")
    if images is not None:
        for picture in images if isinstance(images, list | tuple) else [images]:
            edit.add(pixels_of(picture))
    return edit
