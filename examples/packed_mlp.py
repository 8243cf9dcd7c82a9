"""Packs a PyTorch module, compiles it, and compares it with the original: python packed_mlp.py"""

import torch
from torch import nn

import packdot.torch

device = "cuda" if torch.cuda.is_available() else "cpu"
mlp = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).to(device)
x = torch.randn(8, 1024, device=device)

with torch.no_grad():
    expected = mlp(x)
    packdot.torch.quantize_module(mlp, "q6_k")
    y = torch.compile(mlp, fullgraph=True)(x)

print(mlp)
print(f"relative error: {(y - expected).norm() / expected.norm():.3f}")
