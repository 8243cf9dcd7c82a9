#include "main.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  let four = x_four(place.x, place.y) * sigmoid(gate_four(place.x, place.y));
  y_set_four(place.x, place.y, args.y.cols, four);
}
