// A thread for each query, KV head and page.
#include "main.wgsl"

fn page_of(row: i32, place: u32) -> u32 {
  var s = 0u;
  for (var end = args.query_starts.cols; end - s > 1u;) {
    let middle = (s + end) / 2u;
    if i32(query_starts_bits(0u, middle)) <= row { s = middle; } else { end = middle; }
  }
  return select(NONE, table_bits(s, place), s < args.table.rows);
}

fn run(group: u32) {
  let index = group * THREADS + thread;
  let token = index / args.y.rows;
  let place = index % args.table.cols;
  let head = index % args.y.rows / args.table.cols;
  if token >= args.q.rows || i32(place) >= i32(valid_bits(0u, token)) { return; }
  let page = page_of(i32(args.first_row + token), place);
  var bits = INFINITY_BITS;
  if page < args.bounds.rows / args.kv_heads {
    let size = args.bounds.cols / 2u;
    let width = args.q.cols / args.kv_heads;
    let row = page * args.kv_heads + head;
    var sum = 0.0;
    for (var d = 0u; d < size; d++) {
      let range = vec2f(bounds_at(row, d), bounds_at(row, size + d));
      for (var col = d; col < width; col += size) {
        let value = q_at(token, head * width + col);
        sum += value * select(range.x, range.y, value > 0.0);
      }
    }
    bits = bitcast<u32>(sum);
  }
  y_set_bits(index % args.y.rows, token, bits);
}
