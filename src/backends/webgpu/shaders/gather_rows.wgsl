// x is a window of the rows. The first window also writes the zeros for those that none holds.
#include "main.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  let row = indices_bits(0u, place.x);
  if row >= args.all_rows && args.first_row == 0u {
    y_set_four(place.x, place.y, args.y.cols, vec4f());
  }
#if x
  if row - args.first_row < args.x.rows {
    y_set_four(place.x, place.y, args.y.cols, x_four(row - args.first_row, place.y));
  }
#endif
}
