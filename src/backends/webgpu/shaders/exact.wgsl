// Arithmetic that rounds as IEEE 754 does, for bytes that must equal the host's. WGSL's own may be
// off by a few units, fused or reordered.

// Hides a value from the compiler, so that what made it is rounded and cannot be rearranged.
fn pinned(value: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(value) ^ args.zero);
}

fn mantissa_of(bits: u32) -> u32 {
  return (bits & 0x7FFFFFu) | 0x800000u;
}

// For b > 0. The estimate is mended by its remainder, which is small enough to be exact in 32 bits.
// A subnormal a or quotient gives a zero.
fn divide(a: f32, b: f32) -> f32 {
  let a_bits = bitcast<u32>(a) & ~SIGN_BIT;
  let divisor = mantissa_of(bitcast<u32>(b));
  let doubled = u32(mantissa_of(a_bits) < divisor);
  let dividend = mantissa_of(a_bits) << doubled;
  let inverse = 1.0 / f32(divisor);
  var quotient = i32(f32(dividend) * inverse * 0x1p23f);
  quotient += i32(round(f32(i32(dividend << 23u) - quotient * i32(divisor)) * inverse));
  let twice_left = 2 * (i32(dividend << 23u) - quotient * i32(divisor));
  quotient += i32(twice_left > i32(divisor)) - i32(twice_left < -i32(divisor));

  let exponent = i32(a_bits >> 23u) - i32(bitcast<u32>(b) >> 23u) + 126 - i32(doubled);
  let size = min((u32(clamp(exponent, 0, 254)) << 23u) + u32(quotient), INFINITY_BITS);
  let vanishes = a_bits < 0x800000u || exponent < 0;
  return bitcast<f32>(select(size, 0u, vanishes) | (bitcast<u32>(a) & SIGN_BIT));
}

// Likewise, for a value that is not negative.
fn square_root(value: f32) -> f32 {
  let bits = bitcast<u32>(value);
  let exponent = (bits >> 23u) + 125u;
  let square = mantissa_of(bits) << (exponent & 1u);
  var root = i32(sqrt(f32(square) * 0x1p23f));
  root += i32(round(f32(i32(square << 23u) - root * root) / f32(2 * root)));
  let left = i32(square << 23u) - root * root;
  root += i32(left > root) - i32(left <= -root);
  return select(bitcast<f32>(((exponent / 2u) << 23u) + u32(root)), 0.0, bits < 0x800000u);
}
