"""Importance matrices in the form that llama.cpp wrote before it used GGUF for them."""

import struct

import numpy as np


def older_imatrix(entries):
    body = b"".join(
        struct.pack("<i", len(name))
        + name.encode()
        + struct.pack("<ii", 1, len(values))
        + np.float32(values).tobytes()
        for name, values in entries.items()
    )
    return struct.pack("<i", len(entries)) + body
