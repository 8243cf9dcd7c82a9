#include "float_tile.wgsl"

fn fetch_token(token: u32, col: u32) -> vec4f {
  return x_four_or_zeros(x_token(token), col);
}
