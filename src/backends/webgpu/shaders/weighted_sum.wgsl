#include "main.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  var four = args.a * x_four(place.x, place.y);
#if z
  four += args.b * z_four(place.x, place.y);
#endif
  y_set_four(place.x, place.y, args.y.cols, four);
}
