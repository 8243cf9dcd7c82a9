// A thread for each two elements, which fill a word of the cache.
#include "main.wgsl"
#include "slots.wgsl"

fn run(group: u32) {
  let size = args.keys.cols;
  let pairs = ceil_div(size, 2u);
  let index = group * THREADS + thread;
  let token = index / pairs / args.kv_heads;
  let head = index / pairs % args.kv_heads;
  let row = cache_row(token, head);
  if token >= args.k.rows || row == NONE { return; }
  let d = index % pairs * 2u;
  let col = head * size + d;
  keys_set_two_bits(row, d, size, cached_pair(k_at(token, col), k_at(token, col + 1u)));
  values_set_two_bits(row, d, size, cached_pair(v_at(token, col), v_at(token, col + 1u)));
}
