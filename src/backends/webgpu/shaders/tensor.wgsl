// Access to one tensor of any type, stride and alignment, which lies in BUFFER. Reading beyond the
// tensor is harmless in WGSL, and gives any value. Writing there is not.

#if ATOMIC
fn $_load(word: u32) -> u32 { return atomicLoad(&BUFFER[word]); }
fn $_store(word: u32, bits: u32) { atomicStore(&BUFFER[word], bits); }
fn $_merge(word: u32, bits: u32) { atomicOr(&BUFFER[word], bits); }
#elif WRITTEN
fn $_load(word: u32) -> u32 { return BUFFER[word]; }
fn $_store(word: u32, bits: u32) { BUFFER[word] = bits; }
#else
fn $_load(word: u32) -> u32 { return BUFFER[word / 4u][word % 4u]; }
#endif

// In bytes.
fn $_row(row: u32) -> u32 {
  return args.$.start + row * args.$.pitch;
}

// For rows that are aligned to 4 bytes.
fn $_word(row: u32, index: u32) -> u32 {
  return $_load($_row(row) / 4u + index);
}

fn $_vector(row: u32, index: u32) -> vec4u {
#if VECTORS
  return BUFFER[$_row(row) / 16u + index];
#else
  let first = $_row(row) / 4u + 4u * index;
  return vec4u($_load(first), $_load(first + 1u), $_load(first + 2u), $_load(first + 3u));
#endif
}

const $_MASK = NONE >> (32u - 8u * $_SIZE);

fn $_bits(row: u32, col: u32) -> u32 {
  let byte = $_row(row) + col * $_SIZE;
  return ($_load(byte / 4u) >> (8u * (byte & (4u - $_SIZE)))) & $_MASK;
}

#if FLOAT
fn $_at(row: u32, col: u32) -> f32 {
#if TYPE == f32
  return bitcast<f32>($_bits(row, col));
#elif TYPE == f16
  return f16_value($_bits(row, col));
#else
  return bitcast<f32>($_bits(row, col) << 16u);
#endif
}

// From a column of the tensor that is a multiple of 4, with zeros past the end.
fn $_four(row: u32, col: u32) -> vec4f {
#if VECTORS
#if TYPE == f32
  return bitcast<vec4f>($_vector(row, col / 4u));
#else
  let eight = $_vector(row, col / 8u);
  let words = select(eight.xy, eight.zw, (col & 4u) != 0u);
#if TYPE == f16
  return f16_pairs(words);
#else
  return bf16_pairs(words);
#endif
#endif
#else
  let values = vec4f($_at(row, col), $_at(row, col + 1u), $_at(row, col + 2u), $_at(row, col + 3u));
  return select(vec4f(), values, col + LANES < vec4u(args.$.cols));
#endif
}

// The same from any multiple of 4.
fn $_four_or_zeros(row: u32, col: u32) -> vec4f {
  return select(vec4f(), $_four(row, col), col < args.$.cols);
}
#endif

#if WRITTEN
fn $_set_bits(row: u32, col: u32, bits: u32) {
  let byte = $_row(row) + col * $_SIZE;
#if ATOMIC
  if $_SIZE < 4u {
    let shift = 8u * (byte % 4u);
    atomicAnd(&BUFFER[byte / 4u], ~($_MASK << shift));
    $_merge(byte / 4u, bits << shift);
    return;
  }
#endif
  $_store(byte / 4u, bits);
}

#if FLOAT
fn $_encode(value: f32) -> u32 {
#if TYPE == f32
  return bitcast<u32>(value);
#elif TYPE == f16
  return f16_bits(value);
#else
  return bf16_bits(value);
#endif
}

fn $_set(row: u32, col: u32, value: f32) {
  $_set_bits(row, col, $_encode(value));
}

// Those of two columns that are below `end`.
fn $_set_two(row: u32, col: u32, end: u32, values: vec2f) {
  $_set_two_bits(row, col, end, vec2u($_encode(values.x), $_encode(values.y)));
}

fn $_set_two_bits(row: u32, col: u32, end: u32, bits: vec2u) {
  let byte = $_row(row) + col * $_SIZE;
  if $_SIZE == 2u && byte % 4u == 0u && col + 1u < end {
    $_store(byte / 4u, bits.x | (bits.y << 16u));
    return;
  }
  if col < end { $_set_bits(row, col, bits.x); }
  if col + 1u < end { $_set_bits(row, col + 1u, bits.y); }
}

fn $_set_four(row: u32, col: u32, end: u32, values: vec4f) {
  $_set_two(row, col, end, values.xy);
  $_set_two(row, col + 2u, end, values.zw);
}
#endif
#endif
