# The types of python/bindings.
import builtins
import enum
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

_Path: TypeAlias = str | os.PathLike[str]
_Floats: TypeAlias = npt.NDArray[np.float32]
_Bytes: TypeAlias = npt.NDArray[np.uint8]
_Formats: TypeAlias = tuple[int, int | None, str, str]
_MatrixType: TypeAlias = tuple[str, int, int, int, str, str, float]
Queue: TypeAlias = tuple[Device, int, Callable[[int], object] | None]

version: str

class Error(RuntimeError): ...
class QueueFullError(Error): ...
class OutOfMemoryError(Error, MemoryError): ...

def command(words: list[bytes], /) -> int: ...

class Device:
    def __init__(self, name: str, threads: int, gpu_memory: int, /) -> None: ...
    name: str
    description: str

def list_devices() -> list[tuple[str, str, bool]]: ...

class Packed:
    @staticmethod
    def from_arrays(type: _MatrixType, data: object, scales: object, zeros: object) -> Packed: ...
    type: _MatrixType
    def arrays(self) -> tuple[_Bytes | None, ...]: ...
    def dequantize(self) -> _Floats: ...
    def slice_rows(self, first: int, count: int, threads: int, /) -> Packed: ...
    def slice_cols(self, first: int, count: int, threads: int, /) -> Packed: ...
    def gather_rows(self, rows: list[int], /) -> Packed: ...

class Resident:
    def unload(self) -> Packed: ...
    def memory(self) -> object: ...

def quantize(array: object, format: str, group: int, threads: int, /) -> Packed: ...
def stack_rows(parts: list[Packed], /) -> Packed: ...
def load(device: Device, matrix: Packed, /) -> Resident: ...
def load_experts(device: Device, parts: list[Packed], count: int, /) -> Resident: ...
def adopt(device: Device, type: _MatrixType, memory: object, holds: bool, /) -> Resident: ...
def packed_bytes(type: _MatrixType, /) -> int: ...
def column_step(type: _MatrixType, /) -> int: ...
def fitted_format(format: str, cols: int, /) -> str: ...
def is_low_bit(format: str, /) -> bool: ...
def check_trained_for(array: object, format: str, /) -> None: ...
def formats() -> list[str]: ...

class ModelUse(enum.Enum):
    TENSORS = 0
    LOGITS = 1

class QuantizeOptions:
    def __init__(
        self,
        group: int,
        threads: int,
        pure: bool,
        force: bool,
        tensor_types: list[str],
        imatrix: _Path | None,
    ) -> None: ...

class Checkpoint:
    @staticmethod
    def open(
        name: _Path, use: ModelUse, type: str, quantize: QuantizeOptions, tokenizer: _Path | None
    ) -> Checkpoint: ...
    @staticmethod
    def open_metadata(name: _Path, tokenizer: _Path | None) -> Checkpoint: ...
    def without_tensors(self) -> Checkpoint: ...
    def metadata(self) -> dict[str, Any]: ...
    def tensors(self) -> list[tuple[str, list[int], str, int]]: ...
    def spec(self) -> Any: ...
    def read(self, index: int, /) -> Packed: ...
    def quantize(self, type: str, options: QuantizeOptions, /) -> Checkpoint: ...
    def save(self, path: _Path, /) -> None: ...
    def write_kv_policy(
        self,
        path: _Path,
        text: str,
        bits: float,
        by_head: bool,
        window: int,
        sink: int,
        tokens: int,
        device: str,
        threads: int,
        /,
    ) -> None: ...
    def write_calibrated(
        self,
        path: _Path,
        type: str,
        size: int,
        quantize: QuantizeOptions,
        text: str | None,
        tokens: int,
        device: str,
    ) -> None: ...

def parse_size(text: str, /) -> int: ...
def check_recipe(type: str, /) -> None: ...

# Each takes a Queue, and then the arguments in bindings/ops.cpp.
linear: Callable[..., None]
transposed_linear: Callable[..., None]
linear_at: Callable[..., None]
transposed_linear_at: Callable[..., None]
route: Callable[..., None]
experts: Callable[..., None]
delta_net: Callable[..., None]
embed: Callable[..., None]
kv_append: Callable[..., None]
kv_compress: Callable[..., None]
attention: Callable[..., None]
sparse_attention: Callable[..., None]
index_quantize: Callable[..., None]
index_append: Callable[..., None]
reorder_scales: Callable[..., None]
block_scores: Callable[..., None]
top_blocks: Callable[..., None]

def page_bytes(format: str, tokens: int, head_size: int, /) -> int: ...

class KvOptions:
    def __init__(
        self,
        preset: str,
        keys: str | None,
        values: str | None,
        window: int | None,
        sink: int | None,
        exact_layers: tuple[int, ...],
        shortlist: int,
        sparse: int,
        fp4_index: bool,
        formats: list[_Formats],
    ) -> None: ...
    def resolved(self) -> tuple[str, str, int, int, list[_Formats]]: ...

class KvCache:
    def __init__(
        self,
        device: Device,
        layers: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        context: int,
        sequences: int,
        batch_tokens: int,
        kv: KvOptions,
        /,
    ) -> None: ...
    def advance(self, counts: list[int], stream: int, /) -> None: ...
    def reorder(self, sources: list[int], stream: int, /) -> None: ...
    def attend(
        self,
        queue: Queue,
        layer: int,
        q: object,
        k: object,
        v: object,
        y: object,
        scale: float,
        sinks: object,
        mask: object,
        /,
    ) -> None: ...
    def lengths(self) -> list[int]: ...
    def nbytes(self) -> int: ...
    def truncate(self, sequence: int, length: int, /) -> None: ...

class SharedBasis:
    @staticmethod
    def fit(keys: object, format: str, tokens: int, size: int, /) -> SharedBasis: ...
    @staticmethod
    def from_array(basis: object, shape: tuple[int, ...], /) -> SharedBasis: ...
    def array(self) -> tuple[list[int], bytes]: ...

class KvPage:
    @staticmethod
    def encode(
        array: object, format: str, tokens: int, size: int, keys: bool, basis: SharedBasis | None
    ) -> KvPage: ...
    @staticmethod
    def from_bytes(
        data: builtins.bytes,
        format: str,
        tokens: int,
        size: int,
        keys: bool,
        basis: SharedBasis | None,
    ) -> KvPage: ...
    basis: SharedBasis | None
    format: str
    tokens: int
    head_size: int
    def decode(self) -> _Floats: ...
    def bytes(self) -> builtins.bytes: ...

class PageAttention:
    def __init__(self, device: Device, budget: int | None, timed: bool) -> None: ...
    def take_trace(self) -> dict[str, Any]: ...
    def score(self, q: object, rows: int, keys: list[KvPage], /) -> _Floats: ...
    def mix(self, weights: object, rows: int, values: list[KvPage], /) -> _Floats: ...
    def attend(
        self, q: object, rows: int, keys: list[KvPage], values: list[KvPage], /
    ) -> _Floats: ...

class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, /) -> None: ...
    size: int
    start_token: int | None
    end_tokens: list[int]
    def encode(self, text: str, start: bool, control: bool, end: bool, /) -> list[int]: ...
    def encode_chat(self, chat: str, /) -> list[int]: ...
    def decode(self, tokens: list[int], /) -> bytes: ...

class DraftOptions:
    @staticmethod
    def open(name: _Path, tokens: int, /) -> DraftOptions: ...
    @staticmethod
    def of(model: Checkpoint, tokens: int, /) -> DraftOptions: ...

class Adapter:
    @staticmethod
    def open(name: str | os.PathLike[str], scale: float, base: Checkpoint, /) -> Adapter: ...
    name: str

def with_adapters(model: Checkpoint, adapters: list[Adapter], /) -> Checkpoint: ...
def merge_adapters(model: Checkpoint, /) -> Checkpoint: ...

class LanguageModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        context: int,
        sequences: int,
        batch_tokens: int,
        kv: KvOptions,
        snapshot_memory: int,
        draft: DraftOptions,
        adapters: list[Adapter],
        /,
    ) -> None: ...
    @property
    def device_name(self) -> str: ...
    context: int
    vocabulary: int
    experts: int
    chosen_experts: int
    sliding_window: int
    recurrent_layers: int
    state_bytes: int
    weight_bytes: int
    def logits(self, sequence: Sequence, tokens: list[int], /) -> _Floats: ...
    def step(self, batch: list[tuple[Sequence, list[int]]], /) -> _Floats: ...

class Sequence:
    def __init__(self, model: LanguageModel, prefix: Sequence | None, adapter: str) -> None: ...
    def tokens(self) -> list[int]: ...
    def cached_tokens(self) -> int: ...
    def truncate(self, length: int, /) -> None: ...

# Has the fields of the C++ struct.
class AnswerChoices: ...

class Pooling(enum.Enum):
    NONE = 0
    LAST = 1
    MEAN = 2

class Request:
    @staticmethod
    def of_tokens(
        tokenizer: Tokenizer,
        tokens: list[int],
        response_format: str,
        choices: AnswerChoices,
        continues: bool,
        /,
    ) -> Request: ...
    @staticmethod
    def of_chat(tokenizer: Tokenizer, chat: str, choices: AnswerChoices, /) -> Request: ...
    def restrict(
        self, biases: dict[int, float], allowed: list[int], ignore_end: bool, /
    ) -> None: ...
    adapter: str
    logprobs: int | None
    score_from: int | None
    pooling: Pooling

class Mailbox:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

_Scored: TypeAlias = list[tuple[int, float, list[tuple[int, float]]]]

class Reply:
    def take(
        self,
    ) -> tuple[
        str,
        list[int],
        str,
        list[tuple[str, str, str]],
        _Scored,
        _Scored,
        list[float],
        str | None,
        int,
        int,
        int,
    ]: ...
    def cancel(self) -> None: ...
    def wait(self, until_done: bool, milliseconds: int, /) -> bool: ...
    def post_to(self, mailbox: Mailbox, name: int, /) -> None: ...

class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        like: Device,
        context: int,
        sequences: int,
        batch_tokens: int,
        kv: KvOptions,
        cache_bytes: int,
        prefix_cache: bool,
        queue: int | None,
        draft: DraftOptions,
        adapters: list[Adapter],
    ) -> None: ...
    context: int
    width: int
    pooling: Pooling
    def tokenizer(self) -> Tokenizer: ...
    def status(self) -> tuple[int, ...]: ...
    def submit(self, requests: list[Request], /) -> list[Reply]: ...
    def close(self) -> None: ...

class Answer:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, request: Request, /) -> None: ...
    def step(self) -> str | None: ...
    def result(self) -> tuple[str, list[int], str, int, int, float, float, int, int]: ...

class ImageModel:
    @staticmethod
    def open(
        name: _Path,
        vae: _Path | None,
        text_encoder: _Path | None,
        with_text_encoder: bool,
        tokenizer: _Path | None,
        loras: list[tuple[_Path, float]],
    ) -> ImageModel: ...

class Text:
    @staticmethod
    def of_context(context: object, /) -> Text: ...

class Edit:
    def __init__(self, width: int | None, height: int | None, strength: float | None) -> None: ...
    def add(self, picture: object, /) -> None: ...
    @property
    def size(self) -> tuple[int, int]: ...

class DenoiseOptions:
    def __init__(
        self,
        steps: int | None,
        times: list[float],
        guidance: float | None,
        reuse: int,
        ab2: float,
        skip: tuple[int, int] | None,
        tail_delta: tuple[int, int] | None,
        double_blocks: int | None,
        single_blocks: int | None,
        profile: int,
        progress: Callable[[int, int], object] | None,
    ) -> None: ...
    seed: int
    def set_noise(self, noise: object, /) -> None: ...
    def set_start(self, latent: object, strength: float, /) -> None: ...
    def add_reference(self, latent: object, /) -> None: ...

class ImagePipeline:
    def __init__(
        self,
        model: ImageModel,
        device: Device,
        type: str,
        linears: list[tuple[str, str]],
        rotate: bool,
        quantize: QuantizeOptions,
        text_type: str,
        text_layers: list[int],
        text_tokens: int,
        text_cache: _Path | None,
        vae_tile: int,
    ) -> None: ...
    @property
    def device_name(self) -> str: ...
    context_width: int
    latent_channels: int
    def grid(self, width: int, height: int, /) -> tuple[int, int]: ...
    def text(self, prompt: str, /) -> Text: ...
    def encode(self, picture: object, /) -> _Floats: ...
    def decode(self, latent: object, /) -> _Bytes: ...
    def complete(self, edit: Edit, negative: str, options: DenoiseOptions, /) -> None: ...
    def denoise(
        self, text: Text, grid: tuple[int, int], options: DenoiseOptions, /
    ) -> tuple[_Floats, dict[str, Any]]: ...
    def inspect(
        self, text: Text, grid: tuple[int, int], options: DenoiseOptions, name: str, /
    ) -> tuple[_Floats, _Floats]: ...
    def predict(
        self, text: Text, latent: object, time: float, references: list[Any], /
    ) -> _Floats: ...

def denoise_schedule(tokens: int, steps: int, /) -> list[float]: ...
def read_picture(path: _Path, /) -> _Bytes: ...
def decode_picture(file: bytes, /) -> _Bytes: ...
def write_png(path: _Path, picture: object, texts: list[tuple[str, str]], /) -> None: ...
