"""Small files and caches that lose little."""

import os
from collections.abc import Mapping

from packdot import _core
from packdot._checkpoint import Path, Source, open_core, rules_of
from packdot._device import DeviceLike, own_device


def write_calibrated(
    source: Source,
    path: Path,
    *,
    type: str | None = None,
    size: int | str | None = None,
    text: str | None = None,
    tokens: int = 32768,
    imatrix: Path | None = None,
    tensor_types: Mapping[str, str] | None = None,
    pure: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Writes a language model as a GGUF file, whole or not at all. It runs the model to do so.

    Args:
        source: As for `Checkpoint`, or one that is open.
        path: The file to write.
        type: A mix such as "q3_k_m", or a format.
        size: In place of `type`: the most bytes, or "4.5GB". It picks the mix that loses least.
        text: Each matrix is rounded so that its outputs on this text change least.
        tokens: The most of the text that is used.
        imatrix: In place of `text`: an importance matrix from llama.cpp.
        tensor_types: Formats for the matrices whose names match, by regular expression.
        pure: Gives one format to every matrix, the embedding and the output head too.
        device: Where the model runs, half a layer at a time.
    """
    if (type is None) == (size is None):
        raise ValueError("give either a type or a size")
    if type is not None:
        _core.check_recipe(type)
    most = 0 if size is None else _core.parse_size(str(size))
    on = own_device(device)
    options = _core.QuantizeOptions(32, on._threads, pure, False, rules_of(tensor_types), imatrix)
    model = open_core(
        source, _core.ModelUse.LOGITS, type=None, pure=False, force=False, tokenizer=None
    )
    model.write_calibrated(path, type or "", most, options, text, tokens, on.name)


def write_kv_policy(
    source: Source,
    path: Path,
    *,
    text: str,
    bits: float = 4.5,
    by_head: bool = False,
    window: int = 128,
    sink: int = 64,
    tokens: int = 1024,
    device: DeviceLike = "auto",
) -> None:
    """Finds the formats of the KV cache that lose least on `text`, and writes them as a policy.

    Args:
        source: As for `Checkpoint`, or one that is open.
        path: The .json file to write, which `kv` then takes.
        bits: The most for a cached value, on average. "compact" has 4.5.
        by_head: Lets the KV heads of a layer differ, which loses less and is slower.
        window, sink: As in `KvOptions`.
        tokens: The most of the text that is used.
        device: Where the model runs, half a layer at a time.
    """
    if not os.fspath(path).lower().endswith(".json"):
        raise ValueError("path must end in .json, by which kv tells it from a preset")
    on = own_device(device)
    model = open_core(
        source, _core.ModelUse.LOGITS, type=None, pure=False, force=False, tokenizer=None
    )
    model.write_kv_policy(path, text, bits, by_head, window, sink, tokens, on.name, on._threads)
