"""Neural networks on packed low-bit data.

The ops take NumPy arrays and PyTorch tensors without copying them, and return the kind that they
were given. `packdot.torch` has the same ops for `torch.compile`, and modules built on them.
"""

from packdot._attention import (
    PackedPages,
    attention,
    kv_append,
    kv_compress,
    page_bytes,
    sparse_attention,
)
from packdot._cache import KvCache, KvOptions
from packdot._calibrate import write_calibrated, write_kv_policy
from packdot._checkpoint import Checkpoint, TensorInfo
from packdot._core import Error, OutOfMemoryError, QueueFullError
from packdot._core import version as __version__
from packdot._delta_net import delta_net, delta_state_shape
from packdot._denoising import Denoised, denoise_schedule
from packdot._device import Device, DeviceInfo, devices
from packdot._engine import Engine, EngineStatus, Score
from packdot._experts import PackedExperts, experts, route
from packdot._image import ImagePipeline
from packdot._indexer import block_scores, index_append, index_quantize, reorder_scales, top_blocks
from packdot._language import Generation, LanguageModel, Sequence, Stream
from packdot._linear import embed, linear, transposed_linear
from packdot._matrix import MatrixType, PackedMatrix, formats, quantize, stack
from packdot._onnx import from_matmul_nbits
from packdot._pages import KvPage, KvTrace, PageAttention, SharedBasis
from packdot._picture import read_picture, write_png
from packdot._reply import Reply, Response, ScoredToken, ToolCall
from packdot._tokenizer import Tokenizer

__all__ = [
    "Checkpoint",
    "Denoised",
    "Device",
    "DeviceInfo",
    "Engine",
    "EngineStatus",
    "Error",
    "Generation",
    "ImagePipeline",
    "KvCache",
    "KvOptions",
    "KvPage",
    "KvTrace",
    "SharedBasis",
    "write_kv_policy",
    "LanguageModel",
    "MatrixType",
    "OutOfMemoryError",
    "PackedExperts",
    "PackedMatrix",
    "PackedPages",
    "PageAttention",
    "QueueFullError",
    "Reply",
    "Response",
    "Score",
    "ScoredToken",
    "Sequence",
    "Stream",
    "TensorInfo",
    "Tokenizer",
    "ToolCall",
    "__version__",
    "attention",
    "block_scores",
    "delta_net",
    "delta_state_shape",
    "denoise_schedule",
    "devices",
    "read_picture",
    "embed",
    "experts",
    "formats",
    "from_matmul_nbits",
    "index_append",
    "index_quantize",
    "kv_append",
    "kv_compress",
    "linear",
    "page_bytes",
    "quantize",
    "reorder_scales",
    "route",
    "sparse_attention",
    "stack",
    "top_blocks",
    "transposed_linear",
    "write_calibrated",
    "write_png",
]
