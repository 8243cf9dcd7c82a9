// Each piece of the table writes the rows that it holds, and the first also those that none does.
#include "main.wgsl"
#include "weights.wgsl"

fn run(group: u32) {
  let place = four_of(group, args.y.cols);
  if place.x >= args.y.rows { return; }
  let id = ids_bits(0u, place.x);
  let in_half = id % args.half_rows;
  let quad = in_half / 2u - args.first_quad;
  var four = vec4f();
  if id < args.matrix_rows {
    if quad >= args.weights.rows { return; }
    let j = place.y / 4u % 8u;
    let columns = decode(fetch_codes(quad, place.y / 32u, j), j, fetch_fields(quad, place.y));
    let position = id / args.half_rows * 2u + in_half % 2u;
    unroll i < 4 { four[i] = (columns[i] * row_scales(quad))[position]; }
  } else if args.first_quad > 0u {
    return;
  }
  y_set_four(place.x, place.y, args.y.cols, four);
}
