#include "main.wgsl"
#include "activation.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  let four = activate(gate_four(place.x, place.y), up_four(place.x, place.y));
  y_set_four(place.x, place.y, args.y.cols, four);
}
