// A page that is not finite gets every bit set instead, and stays so, since encoders only add bits.
#include "page_pairs.wgsl"

fn run(group: u32) {
  if !find_pages(group) { return; }
  let bits = select(NONE, 0u, source_is_finite());
  for (var i = thread; i < args.pool.cols; i += THREADS) { pool_set_bits(pool_page, i, bits); }
}
