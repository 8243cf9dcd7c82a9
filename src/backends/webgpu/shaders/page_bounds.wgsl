// Threads share the channels. A page of NaN gets the widest bounds, so that no shortlist passes it
// over.
#include "page_pairs.wgsl"

fn run(group: u32) {
  if !find_pages(group) { return; }
  let finite = source_is_finite();
  for (var col = thread; col < args.x.cols; col += THREADS) {
    var least = x_at(first_source, col);
    var greatest = least;
    for (var token = 1u; token < args.page_tokens; token++) {
      let value = x_at(first_source + token, col);
      least = min(least, value);
      greatest = max(greatest, value);
    }
    pool_set(pool_page, col, select(-F16_MAX, least, finite));
    pool_set(pool_page, args.x.cols + col, select(F16_MAX, greatest, finite));
  }
}
