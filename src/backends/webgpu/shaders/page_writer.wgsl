// What the encoders share. They fill a page that has been cleared, so any thread may add any bits.
#include "page_pairs.wgsl"
#include "exact.wgsl"

// What is not finite reads as 0, since clear_pages has settled such a page.
fn source_bits(token: u32, channel: u32) -> u32 {
  let bits = x_bits(first_source + token, channel);
  return select(0u, bits, is_finite_f16(bits));
}

fn input_of(bits: u32) -> f32 {
  return pinned(f16_scale(bits));
}

// An element of the stored matrix, as formats/kv/encoders.h defines it.
fn stored_bits(row: u32, col: u32) -> u32 {
#if PER_CHANNEL
  return select(0u, source_bits(col, row), col < COLS);
#else
  return select(0u, source_bits(row, col), col < COLS);
#endif
}

fn stored(row: u32, col: u32) -> f32 {
  return input_of(stored_bits(row, col));
}

fn segment_start(segment: u32) -> u32 {
  return ceil_div(segment * ROWS, SEGMENTS);
}

fn put_bits(bit: u32, bits: u32, width: u32) {
  let word = pool_row(pool_page) / 4u + bit / 32u;
  pool_merge(word, bits << (bit % 32u));
  if bit % 32u + width > 32u { pool_merge(word + 1u, bits >> (32u - bit % 32u)); }
}

fn put_half(array_at: u32, index: u32, value: f32) {
  put_bits(8u * array_at + 16u * index, cached_bits(value), 16u);
}

fn put_code(row: u32, group: u32, i: u32, code: u32) {
  put_bits(8u * (row * ROW_STRIDE + group * GROUP_STRIDE) + i * BITS, code, BITS);
}
