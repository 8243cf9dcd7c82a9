#if CLAMPED
// On bits, since a driver may turn a comparison of floats into a minimum, which drops a NaN.
fn limited(values: vec4f) -> vec4f {
  let bits = bitcast<vec4u>(values);
  let sizes = bits & vec4u(~SIGN_BIT);
  let within = min(sizes, vec4u(bitcast<u32>(args.limit))) | (bits ^ sizes);
  return bitcast<vec4f>(select(within, bits, sizes > vec4u(INFINITY_BITS)));
}
#endif

// As ActivationTerms describes it.
fn activate(gates: vec4f, ups: vec4f) -> vec4f {
#if CLAMPED
  let g = select(limited(gates), gates, bitcast<vec4i>(gates) < vec4i());
  let u = limited(ups) + args.shift;
#else
  let g = gates;
  let u = ups;
#endif
  // Beyond this the logistic function is 0 or 1, and the cube could overflow.
  let bounded = clamp(g, vec4f(-200.0), vec4f(200.0));
  return g * sigmoid(bounded * (args.linear + args.cubic * bounded * bounded)) * u;
}
