"""The weights of ONNX Runtime's MatMulNBits."""

import math

from packdot._arrays import Array, any_shape, dtype_name
from packdot._matrix import MatrixType, PackedMatrix

TYPES = {"float16": "f16", "float32": "f32", "uint8": "u8"}


def _check(name: str, array: Array, types: tuple[str, ...], count: int) -> str:
    shape = any_shape(name, array)
    if dtype_name(array) not in types:
        raise TypeError(f"{name} must be {' or '.join(types)}, not {dtype_name(array)}")
    if math.prod(shape) != count:
        raise ValueError(f"{name} must have {count} elements, but its shape is {list(shape)}")
    return TYPES[dtype_name(array)]


def from_matmul_nbits(
    B: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> PackedMatrix:
    """A q4_zp matrix [N, K] from the inputs and attributes of a MatMulNBits node, without loss.

    Args:
        B: uint8 [N, blocks, block_size / 2], where blocks is K / block_size rounded up.
        scales: float16 or float32 [N, blocks], or flat.
        zero_points: uint8 with two to a byte, or floats shaped like `scales`. The default is 8.
        bits: Must be 4.
        accuracy_level: Ignored, so that all of a node's attributes can be passed. The
            `activations` of `linear` take its place.
    """
    if bits != 4:
        raise ValueError(f"bits must be 4, not {bits}")
    if min(K, N, block_size) < 1:
        raise ValueError(f"K, N and block_size must be positive, not {K}, {N} and {block_size}")
    blocks = -(-K // block_size)
    arrays = {"data": B, "scales": scales}
    _check("B", B, ("uint8",), N * blocks * block_size // 2)
    scale_type = _check("scales", scales, ("float16", "float32"), N * blocks)
    zero_type = "u8"
    if zero_points is not None:
        any_shape("zero_points", zero_points)
        in_row = (blocks + 1) // 2 if dtype_name(zero_points) == "uint8" else blocks
        zero_type = _check("zero_points", zero_points, tuple(TYPES), N * in_row)
        arrays["zeros"] = zero_points
    kind = MatrixType("q4_zp", N, K, block_size, scale_type, zero_type)
    return PackedMatrix.from_arrays(kind, arrays)
