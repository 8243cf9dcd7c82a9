#include "page_pairs.wgsl"

fn run(group: u32) {
  if !find_pages(group) { return; }
  for (var i = thread; i < args.pool.cols; i += THREADS) { pool_set_bits(pool_page, i, 0u); }
}
