#include "main.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
#if orders
  let row = place.x / args.orders.cols;
  let order = orders_bits(row, place.x % args.orders.cols);
#else
  let row = place.x;
  let order = 0u;
#endif
  var four: vec4f;
  unroll i < 4 {
    let col = columns_bits(order, place.y + i);
    four[i] = select(0.0, x_at(row, col), order < args.columns.rows && col < args.x.cols);
  }
  y_set_four(place.x, place.y, args.y.cols, four);
}
