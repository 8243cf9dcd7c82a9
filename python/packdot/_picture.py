"""Pictures, as uint8 [height, width, 3] in RGB, and their files."""

import io
import os
import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._arrays import Array, any_shape, dtype_name, on_host, shape_of
from packdot._checkpoint import Path

Picture: TypeAlias = npt.NDArray[np.uint8]


class PillowImage(Protocol):
    def getexif(self) -> Any: ...


PictureLike: TypeAlias = Path | bytes | Array | PillowImage


def read_picture(file: Path | bytes) -> Picture:
    """A PNG or JPEG file, or its bytes, as a viewer shows it: upright, in sRGB, and on white."""
    return _core.decode_picture(file) if isinstance(file, bytes) else _core.read_picture(file)


def write_png(path: Path, picture: Array, texts: Mapping[str, str] | None = None) -> None:
    """Writes uint8 [height, width, 3], whole or not at all, with `texts` as text chunks."""
    shape_of("picture", picture, "height", "width", 3)
    _core.write_png(path, _levels_of(picture), list((texts or {}).items()))


def pixels_of(picture: PictureLike) -> Array:
    """uint8 [height, width, 3], or 4 with opacity."""
    if isinstance(picture, str | os.PathLike | bytes):
        return read_picture(picture)
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(picture, pillow.Image):
        return read_picture(_file_of(picture))
    array = cast(Array, picture)
    shape = any_shape("picture", array)
    if len(shape) == 2:
        return np.repeat(np.asarray(_levels_of(array))[..., None], 3, axis=2)
    if len(shape) != 3 or shape[2] not in (3, 4):
        raise ValueError(f"a picture must be [height, width], or with 3 or 4 channels, not {shape}")
    return _levels_of(array)


def _levels_of(picture: Array) -> Array:
    if dtype_name(picture) != "uint8":
        raise TypeError(f"picture must be uint8, not {dtype_name(picture)}")
    return on_host(picture)


def _file_of(image: Any) -> bytes:
    """Pillow applies neither rotation nor colour profile, so they go the way that a file's do."""
    file = io.BytesIO()
    kept = {"exif": image.getexif(), "icc_profile": image.info.get("icc_profile")}
    if image.mode == "CMYK":
        image.save(file, "JPEG", quality=100, **kept)
    else:
        image.save(file, "PNG", compress_level=0, **kept)
    return file.getvalue()
