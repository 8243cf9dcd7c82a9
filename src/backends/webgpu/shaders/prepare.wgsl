// The prologue of a product: normalises, modulates and rotates a token, and rounds it to int8.
#include "main.wgsl"
#include "exact.wgsl"
#include "team.wgsl"

const SPAN = 4u * THREADS;

// Σ (x - centre) and Σ (x - centre)², divided by their number.
fn moments(token: u32, centre: f32) -> vec2f {
  var sums = vec2f();
  for (var start = 4u * thread; start < args.x.cols; start += 4u * SPAN) {
    unroll i < 4 {
      let col = start + i * SPAN;
      let values = select(vec4f(), x_four(token, col) - centre, col + LANES < vec4u(args.x.cols));
      sums += vec2f(sum_of(values), dot(values, values));
    }
  }
  return team_sum(sums.xyxy, THREADS).xy / f32(args.x.cols);
}

fn rotated(input: vec4f) -> vec4f {
  var four = hadamard(input, ROTATION);
  for (var bit = 1u; bit < ROTATION / 4u; bit *= 2u) {
    four = from_partner(four, bit) + select(four, -four, (thread & bit) != 0u);
  }
  return four / sqrt(f32(max(ROTATION, 1u)));
}

fn transformed(token: u32, col: u32, mean: f32, factor: f32) -> vec4f {
  var four = x_four(token, col);
#if norm
  four *= factor * norm_four(0u, col);
#elif scale
  four = (four - mean) * factor * (1.0 + scale_four(0u, col)) + shift_four(0u, col);
#endif
#if signs
  four *= signs_four(0u, col);
#endif
  four = select(vec4f(), four, col + LANES < vec4u(args.x.cols));
#if ROTATION
  four = rotated(four);
#endif
#if last_signs
  four *= last_signs_four(0u, col);
#endif
  return four;
}

#if steps
#include "int8_steps.wgsl"

fn store_int8(token: u32, col: u32, codes: vec4f, largest: f32) {
  let unit = select(divide(largest, 127.0), largest, bitcast<u32>(largest) == INFINITY_BITS);
  let sum = team_sum(vec4f(sum_of(codes)), 4u).x;
  if col >= 4u * args.values.cols { return; }
  values_set_bits(token, col / 4u, pack4xI8(vec4i(codes)));
  if col % 16u == 0u {
    steps_set_two(token, col / 8u, NONE, vec2f(unit, unit * sum));
  }
}
#endif

fn run(group: u32) {
  let token = group / args.parts;
  var mean = 0.0;
  var factor = 1.0;
#if scale
  mean = moments(token, 0.0).x;
  factor = inverseSqrt(moments(token, mean).y + args.eps);
#elif norm
  factor = inverseSqrt(moments(token, 0.0).y + args.eps);
#endif

#if BY_ROW
  var largest = 0.0;
  for (var start = 0u; start < args.x.cols; start += SPAN) {
    largest = max(largest, largest_size(transformed(token, start + 4u * thread, mean, factor)));
  }
  largest = team_max(vec4f(largest), THREADS).x;
#endif

  for (var start = group % args.parts * SPAN; start < args.x.cols; start += args.parts * SPAN) {
    let col = start + 4u * thread;
    let four = transformed(token, col, mean, factor);
#if BY_ROW
    // W8A8 defines this rounding, with ties away from zero.
    var quotients: vec4f;
    unroll i < 4 { quotients[i] = divide(four[i] * 127.0, largest); }
    let whole = trunc(quotients);
    let codes = whole + trunc(2.0 * (quotients - whole));
    store_int8(token, col, clamp(codes, vec4f(-127.0), vec4f(127.0)), largest);
#elif ROUNDED
    let largest = team_max(vec4f(largest_size(four)), ROUNDED / 4u).x;
    let codes = round(four * divide(127.0, max(largest, 0x1p-100f)));
    store_int8(token, col, codes, largest);
#else
    values_set_four(token, col, args.values.cols, four);
#endif
  }
}
