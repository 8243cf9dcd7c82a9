#include "main.wgsl"

fn run(group: u32) {
  let index = group * THREADS + thread;
  let quad = index % QUADS;
  let head = index / QUADS % y_HEADS;
  let row = index / QUADS / y_HEADS;
  if row >= args.padded_rows { return; }
  let place = y_place(row, head, quad);
  y_set_bits(place.x, place.y, select(0u, x_quad(row, head, quad), row < args.rows));
}
