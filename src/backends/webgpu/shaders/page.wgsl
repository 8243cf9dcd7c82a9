// Decodes compressed pages, one in each row of $. docs/kv-formats.md defines their bytes.

fn $_half(page: u32, array_at: u32, index: u32) -> f32 {
  return f16_value($_word(page, array_at / 4u + index / 2u) >> (index % 2u * 16u));
}

// From a multiple of 4.
fn $_halves(page: u32, array_at: u32, index: u32) -> vec4f {
  let eight = $_vector(page, array_at / 16u + index / 8u);
  return f16_pairs(select(eight.xy, eight.zw, (index & 4u) != 0u));
}

// The bits from the code of a stored element on.
fn $_code_bits(page: u32, row: u32, col: u32) -> u32 {
  let bit = col % $_GROUP * $_BITS;
  let word = (row * $_ROW_STRIDE + col / $_GROUP * $_GROUP_STRIDE) / 4u + bit / 32u;
  let low = $_word(page, word) >> (bit % 32u);
  if $_BITS != 3u { return low; }
  return low | (($_word(page, word + 1u) << 1u) << (31u - bit % 32u));
}

#if MODE == low_rank
fn $_basis(part: u32, page: u32, r: u32, i: u32) -> f32 {
#if BASIS == stored
  return $_half(page, $_BASIS_AT, (part * $_RANK + r) * $_GROUP + i);
#elif BASIS == apart
  return basis_at(part * $_RANK + r, i);
#elif BASIS == hadamard
  return hadamard_basis($_GROUP, r, i);
#else
  return dct_basis($_GROUP, r, i);
#endif
}
#endif

// Four elements of the stored matrix from a multiple of 4, or with `count` 1, one from any column.
// The four must lie in one group.
fn $_stored(page: u32, row: u32, col: u32, count: u32) -> vec4f {
  let group = col / $_GROUP;
  let cell = row * $_GROUPS + group;
  let part = group * $_SEGMENTS + row * $_SEGMENTS / $_ROWS;
  let index = row * $_COLS + col;
  var four = vec4f();
#if MODE == f16
  if count == 4u {
    return f16_pairs(vec2u($_word(page, index / 2u), $_word(page, index / 2u + 1u)));
  }
  four.x = $_half(page, 0u, index);
#elif MODE == f32
  unroll j < 4 { four[j] = bitcast<f32>($_word(page, index + j)); }
#elif MODE == int8
  let levels = unpack4xI8($_word(page, index / 4u) >> (index % 4u * 8u));
  four = vec4f(levels) * $_half(page, $_SCALES_AT, row);
#elif MODE == low_rank
  let i = col % $_GROUP;
  unroll j < 4 { four[j] = $_half(page, $_MEAN_AT, part * $_GROUP + i + j); }
  for (var r = 0u; r < $_RANK; r++) {
    let coefficient = $_half(page, $_COEFFS_AT, cell * $_RANK + r);
    unroll j < 4 { four[j] += coefficient * $_basis(part, page, r, i + j); }
  }
#else
  let codes = (vec4u($_code_bits(page, row, col)) >> ($_BITS * LANES)) & vec4u((1u << $_BITS) - 1u);
#if MODE == affine
  four = (vec4f(codes) - f32($_ZERO)) * $_half(page, $_SCALES_AT, cell);
#if !SYMMETRIC
  four += $_half(page, $_BIAS_AT, cell);
#endif
#elif MODE == lut
  unroll j < 4 { four[j] = $_half(page, $_CODEBOOKS_AT, (part << $_BITS) + codes[j]); }
#else
  unroll j < 4 { four[j] = $_half(page, $_CODEBOOKS_AT, codes[j]); }
  four *= $_half(page, $_SCALES_AT, cell);
#endif
#endif
  return four;
}

fn $_stored_four(page: u32, token: u32, d: u32) -> vec4f {
  var four: vec4f;
#if PER_CHANNEL
#if MODE == affine
  // With one group for each channel, the scales of neighbours take one load.
  if $_GROUPS == 1u && $_CHANNELS % 4u == 0u {
    var codes: vec4u;
    unroll j < 4 { codes[j] = $_code_bits(page, d + j, token) & ((1u << $_BITS) - 1u); }
    four = (vec4f(codes) - f32($_ZERO)) * $_halves(page, $_SCALES_AT, d);
#if !SYMMETRIC
    four += $_halves(page, $_BIAS_AT, d);
#endif
    return four;
  }
#endif
  unroll j < 4 { four[j] = $_stored(page, d + j, token, 1u).x; }
#else
  if $_GROUP % 4u == 0u { return $_stored(page, token, d, 4u); }
  unroll j < 4 { four[j] = $_stored(page, token, d + j, 1u).x; }
#endif
  return four;
}

// Four channels of the token at `row`, which counts over all pages, with zeros past the last.
fn $_read(row: u32, d: u32) -> vec4f {
  let page = row / $_TOKENS;
  let token = row % $_TOKENS;
#if MODE == turbo3
  // Of the Hadamard transform of a group, just these four results.
  var four = vec4f();
  let first = d / max($_GROUP, 4u) * max($_GROUP, 4u);
  for (var i = 0u; i < $_GROUP; i += 4u) {
    let other = $_stored_four(page, token, first + i);
    four += select(other, -other, countOneBits(i & d) % 2u == 1u);
  }
  if $_GROUP < 4u {
    four = select(vec4f(), four, d + LANES < vec4u($_GROUPS * $_GROUP));
  }
  four = hadamard(four, $_GROUP) / sqrt(f32($_GROUP));
#else
  let four = $_stored_four(page, token, d);
#endif
  if $_CHANNELS % 4u == 0u { return four; }
  return select(vec4f(), four, d + LANES < vec4u($_CHANNELS));
}
