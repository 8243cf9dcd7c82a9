// WGSL's sine is good only to 2^-11, and only up to π. These are good to a few units anywhere.

// For an angle in units of 2^-32 of a turn.
fn cos_sin_of_turn(turn: u32) -> vec2f {
  let quarter = (turn + (1u << 29u)) >> 30u;
  let x = f32(i32(turn - (quarter << 30u))) * (6.283185307179586 / 0x1p32);
  let x2 = x * x;
  let sine = x + x * x2 * (-1.0 / 6.0 + x2 * (1.0 / 120.0 + x2 * (-1.0 / 5040.0 + x2 / 362880.0)));
  let cosine = 1.0 + x2 * (-0.5 + x2 * (1.0 / 24.0 + x2 * (-1.0 / 720.0 + x2 / 40320.0)));
  let turned = select(vec2f(cosine, sine), vec2f(-sine, cosine), (quarter & 1u) != 0u);
  return select(turned, -turned, (quarter & 2u) != 0u);
}

// The 32 bits of 1 / 2π that follow its first `skipped`, which may be negative.
fn inverse_turn_bits(skipped: i32) -> u32 {
  var words = array(0u, 0u, 0x28BE60DBu, 0x9391054Au, 0x7F09D5F4u, 0x7D4D3770u, 0x36D8A566u,
                    0x4F10E410u);
  let at = u32(max(skipped + 64, 0));
  return (words[at / 32u] << (at % 32u)) | ((words[at / 32u + 1u] >> 1u) >> (31u - at % 32u));
}

// The mantissa times just those bits of 1 / 2π that decide the fraction of a turn.
fn cos_sin(radians: f32) -> vec2f {
  let bits = bitcast<u32>(radians);
  let mantissa = (bits & 0x7FFFFFu) | 0x800000u;
  let exponent = i32((bits >> 23u) & 255u) - 150;
  let turn = mantissa * inverse_turn_bits(exponent) +
             u32(f32(mantissa) * f32(inverse_turn_bits(exponent + 32)) * 0x1p-32f);
  return cos_sin_of_turn(select(turn, 0u - turn, bits >= SIGN_BIT));
}
