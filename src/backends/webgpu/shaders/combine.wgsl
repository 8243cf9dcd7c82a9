// Adds up the outputs of a token's experts by their shares.
#include "main.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  var sum = vec4f();
#if residual
  sum = residual_four(place.x, place.y);
#endif
  for (var j = 0u; j < args.experts.cols; j++) {
    if experts_bits(place.x, j) >= args.count { continue; }
    sum += shares_at(place.x, j) * outputs_four(place.x * args.experts.cols + j, place.y);
  }
  y_set_four(place.x, place.y, args.y.cols, sum);
}
