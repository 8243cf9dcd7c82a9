// The modes with a scale for each group, and plain floats. A thread takes a group, and repeats the
// host's operations in their order, since those decide the bytes.
#include "page_writer.wgsl"

// As the host compares, so that the same one of two zeros wins.
fn widened(range: vec2f, other: vec2f) -> vec2f {
  let wider = vec2(rank_of(other.x) < rank_of(range.x), rank_of(other.y) > rank_of(range.y));
  return select(range, other, wider);
}

// The host has four lanes, and then takes what is left over.
fn extremes(row: u32, first: u32) -> vec2f {
  var lanes: array<vec2f, 4>;
  unroll j < 4 { lanes[j] = vec2f(stored(row, first)); }
  var i = 0u;
  for (; i + 4u <= GROUP; i += 4u) {
    unroll j < 4 { lanes[j] = widened(lanes[j], vec2f(stored(row, first + i + j))); }
  }
  var range = widened(widened(lanes[0], lanes[1]), widened(lanes[2], lanes[3]));
  for (; i < GROUP; i++) { range = widened(range, vec2f(stored(row, first + i))); }
  return range;
}

#if MODE == affine
fn encode_group(row: u32, group: u32) {
  let range = extremes(row, group * GROUP);
#if SYMMETRIC
  let low = 0.0;
  let scale = max(divide(max(-range.x, range.y), f32(ZERO)), args.least_scale);
#else
  let low = range.x;
  let scale = max(divide(range.y - low, f32((1u << BITS) - 1u)), args.least_scale);
  put_half(BIAS_AT, row * GROUPS + group, low);
#endif
  put_half(SCALES_AT, row * GROUPS + group, scale);
  for (var i = 0u; i < GROUP; i++) {
    let level = round(divide(stored(row, group * GROUP + i) - low, scale));
    put_code(row, group, i, u32(i32(level) + i32(ZERO)));
  }
}
#elif MODE == int8
fn encode_group(row: u32, group: u32) {
  let range = extremes(row, 0u);
  let scale = max(divide(max(-range.x, range.y), 127.0), args.least_scale);
  put_half(SCALES_AT, row, scale);
  let rounded = f16_scale(f16_bits(scale));
  for (var i = 0u; i < COLS && rounded > 0.0; i++) {
    let level = clamp(round(divide(stored(row, i), rounded)), -127.0, 127.0);
    put_bits(8u * (row * COLS + i), u32(i32(level)) & 255u, 8u);
  }
}
#elif MODE == turbo3
var<private> cell: array<f32, GROUP>;

fn centroid(index: u32) -> f32 {
  var bits = array(CENTROID_0, CENTROID_1, CENTROID_2, CENTROID_3, CENTROID_4, CENTROID_5,
                   CENTROID_6, CENTROID_7);
  return pinned(bitcast<f32>(bits[index]));
}

fn cell_norm() -> f32 {
  var lanes = vec4f();
  for (var i = 0u; i < GROUP; i++) {
    let lane = select(0u, i % 4u, GROUP >= 4u);
    lanes[lane] = pinned(lanes[lane] + pinned(cell[i] * cell[i]));
  }
  return square_root(pinned(lanes.x + lanes.y) + pinned(lanes.z + lanes.w));
}

fn encode_group(row: u32, group: u32) {
  for (var i = 0u; i < GROUP; i++) { cell[i] = stored(row, group * GROUP + i); }
  for (var bit = 1u; bit < GROUP; bit *= 2u) {
    for (var i = 0u; i < GROUP; i++) {
      if (i & bit) != 0u { continue; }
      let low = cell[i];
      cell[i] = pinned(low + cell[i + bit]);
      cell[i + bit] = pinned(low - cell[i + bit]);
    }
  }
  let gain = square_root(pinned(f32(GROUP)));
  for (var i = 0u; i < GROUP; i++) { cell[i] = divide(cell[i], gain); }
  let size = cell_norm();
  for (var i = 0u; i < GROUP; i++) {
    let value = divide(gain * cell[i], max(size, args.least_norm));
    var code = 0u;
    cell[i] = centroid(0u);
    unroll j < 7 {
      if value > (centroid(j) + centroid(j + 1u)) * 0.5 {
        code++;
        cell[i] = pinned(cell[i] + pinned(centroid(j + 1u) - centroid(j)));
      }
    }
    put_code(row, group, i, code);
  }
  put_half(SCALES_AT, row * GROUPS + group, divide(size, max(cell_norm(), args.least_norm)));
  for (var j = 0u; j < 8u && row + group == 0u; j++) { put_half(CODEBOOKS_AT, j, centroid(j)); }
}
#else
fn encode_group(row: u32, group: u32) {
  for (var i = 0u; i < COLS; i++) {
#if MODE == f16
    put_half(0u, row * COLS + i, stored(row, i));
#else
    put_bits(32u * (row * COLS + i), bitcast<u32>(stored(row, i)), 32u);
#endif
  }
}
#endif

fn run(page: u32) {
  if !find_pages(page) { return; }
  for (var i = thread; i < ROWS * GROUPS; i += THREADS) { encode_group(i / GROUPS, i % GROUPS); }
}
