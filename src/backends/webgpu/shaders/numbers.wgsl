// WGSL may assume that nothing is NaN or infinite, and leaves the rounding of conversions open. So
// whatever depends on either is done on bits.

const NONE = 0xFFFFFFFFu;
const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7F800000u;
const MINUS_INFINITY_BITS = 0xFF800000u;
const LOWEST = -0x1.FFFFFEp127f;
const F16_MAX = 65504.0f;
const LOG2_E = 1.4426950408889634f;
const LANES = vec4u(0u, 1u, 2u, 3u);

fn ceil_div(value: u32, divisor: u32) -> u32 {
  return (value + divisor - 1u) / divisor;
}

fn is_nan(bits: u32) -> bool {
  return (bits & ~SIGN_BIT) > INFINITY_BITS;
}

// 2 to the power of each score less the largest. `max` alone would turn NaN into a share of 0.
fn shares_of(below_top: vec4f) -> vec4f {
  let nan = (bitcast<vec4u>(below_top) & vec4u(~SIGN_BIT)) > vec4u(INFINITY_BITS);
  return select(exp2(max(below_top, vec4f(-200.0))), below_top, nan);
}

// Ordered as the floats are, with both zeros equal. NaN gives 0, which is below -inf.
fn rank_of(value: f32) -> u32 {
  let bits = bitcast<u32>(value);
  let rank = select(bits | SIGN_BIT, ~bits, bits > SIGN_BIT);
  return select(rank, 0u, is_nan(bits));
}

fn value_of_rank(rank: u32) -> f32 {
  return bitcast<f32>(select(~rank, rank ^ SIGN_BIT, rank >= SIGN_BIT));
}

// unpack2x16float may flush subnormals, and scales often are such: most of Q6_K's. So they never
// depend on it, whatever the device did when it was tried.
fn f16_scales(words: vec2u) -> vec4f {
  let bits = words.xxyy << vec4u(16u, 0u, 16u, 0u);
  let size = (bits >> vec4u(16u)) & vec4u(0x7FFFu);
  let subnormal = bitcast<vec4u>(vec4f(size) * 0x1p-24f) | (bits & vec4u(SIGN_BIT));
  let normal = vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
  return select(normal, bitcast<vec4f>(subnormal), size < vec4u(0x400u));
}

// Of the low 16 bits.
fn f16_scale(bits: u32) -> f32 {
  return f16_scales(vec2u(bits)).x;
}

// For weights, keys and values, of which there are too many to spend instructions on in vain.
fn f16_pairs(words: vec2u) -> vec4f {
#if KEEPS_F16_SUBNORMALS
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
#else
  return f16_scales(words);
#endif
}

fn f16_value(bits: u32) -> f32 {
  return f16_pairs(vec2u(bits)).x;
}

fn bf16_pairs(words: vec2u) -> vec4f {
  return bitcast<vec4f>((words.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u));
}

// Rounds to nearest even, and overflows to infinity.
fn f16_bits(value: f32) -> u32 {
  let bits = bitcast<u32>(value);
  let size = min(bits & ~SIGN_BIT, bitcast<u32>(65536.0f));
  let normal = (size - (112u << 23u) + 0xFFFu + ((size >> 13u) & 1u)) >> 13u;
  let subnormal = u32(round(bitcast<f32>(size) * 0x1p24f));
  let magnitude = select(select(normal, subnormal, size < (113u << 23u)), 0x7E00u, is_nan(bits));
  return ((bits >> 16u) & 0x8000u) | magnitude;
}

fn is_finite_f16(bits: u32) -> bool {
  return (bits & 0x7C00u) != 0x7C00u;
}

// For the KV cache, with NaN in place of an infinity.
fn cached_bits(value: f32) -> u32 {
  let bits = f16_bits(value);
  return select(0x7E00u, bits, is_finite_f16(bits));
}

fn bf16_bits(value: f32) -> u32 {
  let bits = bitcast<u32>(value);
  return select(bits + 0x7FFFu + ((bits >> 16u) & 1u), bits | 0x400000u, is_nan(bits)) >> 16u;
}

fn e4m3_values(codes: vec4u) -> vec4f {
  let size = codes & vec4u(0x7Fu);
  let normal = select((size << vec4u(20u)) + (120u << 23u), vec4u(~SIGN_BIT), size == vec4u(0x7Fu));
  let magnitude = select(normal, bitcast<vec4u>(vec4f(size) * 0x1p-9f), size < vec4u(8u));
  return bitcast<vec4f>(magnitude | ((codes ^ size) << vec4u(24u)));
}

// Twice the values of the four E2M1 codes in the low 16 bits.
fn e2m1_levels(word: u32) -> vec4i {
  let codes = vec4u(word) >> (4u * LANES);
  let size = vec4i((vec4u(0xC8643210u) >> (4u * (codes & vec4u(7u)))) & vec4u(15u));
  return select(size, -size, (codes & vec4u(8u)) != vec4u());
}

fn sum_of(values: vec4f) -> f32 {
  return (values.x + values.y) + (values.z + values.w);
}

// sums + columns · four, in four multiply-adds.
fn add_products(sums: vec4f, columns: mat4x4f, four: vec4f) -> vec4f {
  let first_two = fma(columns[1], four.yyyy, fma(columns[0], four.xxxx, sums));
  return fma(columns[3], four.wwww, fma(columns[2], four.zzzz, first_two));
}

fn sigmoid(values: vec4f) -> vec4f {
  let small = exp2(-abs(values) * LOG2_E);
  return select(vec4f(1.0), small, values < vec4f()) / (1.0 + small);
}

fn silu(values: vec4f) -> vec4f {
  return values * sigmoid(values);
}

// The unnormalised Hadamard transform of each run of `size`, as far as it stays within four values.
fn hadamard(values: vec4f, size: u32) -> vec4f {
  if size == 1u { return values; }
  let pairs = values.xxzz + values.yyww * vec4f(1.0, -1.0, 1.0, -1.0);
  if size == 2u { return pairs; }
  return pairs.xyxy + pairs.zwzw * vec4f(1.0, 1.0, -1.0, -1.0);
}
