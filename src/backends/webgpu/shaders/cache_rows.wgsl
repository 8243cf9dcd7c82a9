// Four channels of a row of KvPages, with zeros past its end and without the tensor scale.
fn $_read(row: u32, d: u32) -> vec4f {
#if CODING == float
  return $_four(row, d);
#elif CODING == e4m3
  var codes: vec4u;
  unroll j < 4 { codes[j] = select(0u, $_bits(row, d + j), d + j < args.$.cols); }
  return e4m3_values(codes);
#else
  let levels = e2m1_levels($_bits(row, d / 2u) | ($_bits(row, d / 2u + 1u) << 8u));
  return vec4f(levels) * (0.5 * e4m3_values(vec4u($_scales_bits(row, d / 16u))));
#endif
}
