// An adapter's second product, and the end of its Linear. A thread makes two outputs.
#include "main.wgsl"
#include "activation.wgsl"

fn adapted(token: u32, col: u32) -> f32 {
  let adapter = adapters_bits(0u, token);
  var sum = product_at(token, col);
  if adapter >= args.count || col >= args.product.cols { return sum; }
  let early = vec4u(args.end_0, args.end_1, args.end_2, args.end_3);
  let late = vec4u(args.end_4, args.end_5, args.end_6, NONE);
  let part = dot(vec4u(vec4u(col) >= early) + vec4u(vec4u(col) >= late), vec4u(1u));
  let row = adapter * args.product.cols + col;
  for (var rank = 0u; rank < args.b.cols; rank += 4u) {
    sum += dot(narrow_four(token, part * args.b.cols + rank), b_four(row, rank));
  }
  return sum;
}

fn run(group: u32) {
  let index = group * THREADS + thread;
  let pairs = ceil_div(args.y.cols, 2u);
  let token = index / pairs;
  let col = index % pairs * 2u;
  if token >= args.y.rows { return; }
  var two = vec2f(adapted(token, col), adapted(token, col + 1u));
#if SWIGLU
  let ups = vec2f(adapted(token, args.y.cols + col), adapted(token, args.y.cols + col + 1u));
  two = activate(two.xyxy, ups.xyxy).xy;
#endif
#if residual
  two += vec2f(residual_at(token, col), residual_at(token, col + 1u));
#endif
  y_set_two(token, col, args.y.cols, two);
}
