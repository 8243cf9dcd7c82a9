"""Packed weights and compressed KV pages in transformers' own models.

Importing this also lets `from_pretrained` pack weights, and read those that were saved packed.
"""

from packdot.torch.transformers._cache import PackedCache
from packdot.torch.transformers._load import load_model
from packdot.torch.transformers._quantizer import PackdotConfig

__all__ = ["PackdotConfig", "PackedCache", "load_model"]
