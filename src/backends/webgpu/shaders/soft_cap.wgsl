#include "main.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  let four = x_four(place.x, place.y);
  let small = exp2(abs(four) * (-2.0 * LOG2_E / args.cap));
  let capped = bitcast<vec4u>(sign(four) * args.cap * (1.0 - small) / (1.0 + small));
  let finite = (bitcast<vec4u>(four) & vec4u(INFINITY_BITS)) != vec4u(INFINITY_BITS);
  y_set_four(place.x, place.y, args.y.cols, bitcast<vec4f>(select(vec4u(NONE), capped, finite)));
}
