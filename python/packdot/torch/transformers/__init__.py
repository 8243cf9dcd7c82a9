"""Packed weights and compressed KV pages in transformers' own models."""

from packdot.torch.transformers._cache import PackedCache
from packdot.torch.transformers._load import load_model

__all__ = ["PackedCache", "load_model"]
