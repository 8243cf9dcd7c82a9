// Finds the scale of a group of activations.

// On bits, so that a NaN wins. It then spoils the scale, and with it the token's outputs.
fn largest_size(four: vec4f) -> f32 {
  let sizes = bitcast<vec4u>(four) & vec4u(~SIGN_BIT);
  return bitcast<f32>(min(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), INFINITY_BITS));
}
