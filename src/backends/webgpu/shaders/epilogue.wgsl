// What becomes of a quad's sums for one token.
#include "weights.wgsl"
#if SWIGLU
#include "activation.wgsl"
#endif

fn store_two(token: u32, col: u32, end: u32, values: vec2f) {
  var result = values;
#if gate
  result *= vec2f(gate_at(0u, col), gate_at(0u, col + 1u));
#endif
#if residual
  result += vec2f(residual_at(token, col), residual_at(token, col + 1u));
#endif
  y_set_two(token, col, end, result);
}

fn finish(tile_token: u32, quad: u32, sums: vec4f) {
  finish_scaled(tile_token, quad, sums * row_scales(quad));
}

// For a kernel that has asked for the rows' scales early.
fn finish_scaled(tile_token: u32, quad: u32, sums: vec4f) {
  let token = y_token(tile_token);
  let first = 2u * matrix_quad(quad);
  if token >= args.y.rows || piece_quad(quad) >= args.weights.rows || first >= args.half_rows {
    return;
  }
  let second = args.half_rows + first;
  var t = sums;
#if bias
  let row = own_expert();
  t += vec4f(bias_at(row, first), bias_at(row, first + 1u), bias_at(row, second),
             bias_at(row, second + 1u));
#endif
#if SWIGLU
  store_two(token, first, args.half_rows, activate(t, t.zwzw).xy);
#else
  store_two(token, first, args.half_rows, t.xy);
  store_two(token, second, args.matrix_rows, t.zw);
#endif
}
