"""packdot's ops as PyTorch operators, and modules with packed weights.

The ops run on the current stream, and work under `torch.compile(fullgraph=True)` and in CUDA
graphs. `packdot.torch.transformers` and `packdot.torch.distributed` build on them.
"""

from packdot.torch._attention import attention, kv_append, kv_compress, sparse_attention
from packdot.torch._experts import route
from packdot.torch._indexer import (
    fp4_indexer_block_scores,
    fp4_indexer_mma_scale_shape,
    fp4_indexer_mma_scale_storage_shape,
    fp4_indexer_mma_scale_storage_stride,
    fp4_indexer_mma_scale_stride,
    fp4_indexer_reorder_scales_for_mma_cute,
    index_append,
    index_quantize,
    top_blocks,
)
from packdot.torch._linear import embed, linear, transposed_linear
from packdot.torch._mixture import PackedMixture
from packdot.torch._modules import PackedEmbedding, PackedLinear
from packdot.torch._swap import load_state_dict, quantize_module
from packdot.torch._weights import PackedWeights

__all__ = [
    "PackedEmbedding",
    "PackedLinear",
    "PackedMixture",
    "PackedWeights",
    "attention",
    "embed",
    "fp4_indexer_block_scores",
    "fp4_indexer_mma_scale_shape",
    "fp4_indexer_mma_scale_storage_shape",
    "fp4_indexer_mma_scale_storage_stride",
    "fp4_indexer_mma_scale_stride",
    "fp4_indexer_reorder_scales_for_mma_cute",
    "index_append",
    "index_quantize",
    "kv_append",
    "kv_compress",
    "linear",
    "load_state_dict",
    "quantize_module",
    "route",
    "sparse_attention",
    "top_blocks",
    "transposed_linear",
]
