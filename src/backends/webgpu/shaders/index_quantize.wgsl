// Makes the bytes of formats/fp4.h, with a thread for each word of four scales.
#include "main.wgsl"
#include "exact.wgsl"

// Starting from the first head keeps the sign of a zero.
fn element(token: u32, head: u32, d: u32) -> f32 {
  let size = args.x.cols / args.heads / args.summed;
  let first = ((head - head % args.parts) * args.summed + head % args.parts) * size + d;
  var sum = x_at(token, first);
  for (var i = 1u; i < args.summed; i++) {
    sum = pinned(sum + x_at(token, first + i * args.parts * size));
  }
  return bitcast<f32>(select(0u, bitcast<u32>(sum), d < size));
}

#if NVFP4
fn scale_code(largest: u32) -> u32 {
  let value = divide(divide(bitcast<f32>(largest), 6.0), args.tensor_scale);
  let bits = bitcast<u32>(value);
  let normal = (bits - (120u << 23u) + 0x7FFFFu + ((bits >> 20u) & 1u)) >> 20u;
  return select(select(normal, u32(round(value * 0x1p9f)), value < 0x1p-6f), 0x7Eu, value >= 448.0);
}

// A magnitude in units of the scale; negative if the scale is 0.
fn in_steps(size: u32, code: u32) -> f32 {
  let unit = e4m3_values(vec4u(code)).x * args.tensor_scale;
  return select(divide(bitcast<f32>(size), unit), -1.0, unit == 0.0);
}
#else
fn scale_code(largest: u32) -> u32 {
  return max(largest >> 23u, 2u) - 2u;
}

// On bits, because the value and the scale may be subnormal, which WGSL may flush.
fn in_steps(size: u32, code: u32) -> f32 {
  let mantissa = select(mantissa_of(size), size, size < 0x800000u);
  return ldexp(f32(mantissa), max(i32(max(size >> 23u, 1u)) - 23 - i32(code), -100));
}
#endif

fn e2m1_code(value: f32, code: u32) -> u32 {
  let bits = bitcast<u32>(value);
  let size = in_steps(bits & ~SIGN_BIT, code);
  let magnitude = u32(size > 0.25) + u32(size >= 0.75) + u32(size > 1.25) + u32(size >= 1.75) +
                  u32(size > 2.5) + u32(size >= 3.5) + u32(size > 5.0);
  return select(((bits >> 31u) << 3u) | magnitude, 0u, size < 0.0);
}

// Writes the codes of a group, and returns its scale.
fn quantize_group(token: u32, head: u32, first: u32, row: u32, word: u32) -> u32 {
  var largest = 0u;
  for (var d = first; d < first + GROUP; d++) {
    largest = max(largest, bitcast<u32>(element(token, head, d)) & ~SIGN_BIT);
  }
  let code = scale_code(largest);
  for (var d = first; d < first + GROUP; d += 8u) {
    var bits = 0u;
    for (var i = 0u; i < 8u; i++) {
      bits |= e2m1_code(element(token, head, d + i), code) << (4u * i);
    }
    codes_set_bits(row, word + d / 8u, bits);
  }
  return code;
}

fn run(group: u32) {
  let index = group * THREADS + thread;
  let quad = index % QUADS;
  let head = index / QUADS % args.heads;
  let token = index / QUADS / args.heads;
  if token >= args.rows { return; }
#if slots
  let slot = slots_bits(0u, token);
  if slot / 128u >= args.codes.rows / args.heads { return; }
  let row = slot / 128u * args.heads + head;
  let word = slot % 128u * 16u;
  let place = vec2u(row, scales_word_in_block(slot % 128u, quad));
#else
  let row = token;
  let word = 16u * head;
  let place = scales_place(args.first_row + token, head, quad);
#endif
  var four = 0u;
  // Rows past the last are the padding of preordered scales.
  for (var i = 0u; i < 4u && token < args.x.rows; i++) {
    four |= quantize_group(token, head, (4u * quad + i) * GROUP, row, word) << (8u * i);
  }
  scales_set_bits(place.x, place.y, four);
}
