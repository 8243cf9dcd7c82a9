// As ActivationTerms describes it.
fn activate(gates: vec4f, ups: vec4f) -> vec4f {
#if CLAMPED
  let limit = vec4f(args.limit);
  let g = select(gates, limit, gates > limit);
  let u = select(ups, sign(ups) * limit, abs(ups) > limit) + args.shift;
#else
  let g = gates;
  let u = ups;
#endif
  // Beyond this the logistic function is 0 or 1, and the cube could overflow.
  let bounded = clamp(g, vec4f(-200.0), vec4f(200.0));
  return g * sigmoid(bounded * (args.linear + args.cubic * bounded * bounded)) * u;
}
