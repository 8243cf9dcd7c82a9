// Element i of row r of the fixed bases of project pages, whose constant row is left out.
#include "angles.wgsl"

fn hadamard_basis(size: u32, r: u32, i: u32) -> f32 {
  return select(1.0, -1.0, countOneBits((r + 1u) & i) % 2u == 1u) / sqrt(f32(size));
}

fn dct_basis(size: u32, r: u32, i: u32) -> f32 {
  return sqrt(2.0 / f32(size)) * cos_sin_of_turn((2u * i + 1u) * (r + 1u) * ((1u << 30u) / size)).x;
}
