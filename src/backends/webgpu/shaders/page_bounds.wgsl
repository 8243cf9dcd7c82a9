// A thread for each channel. A page of NaN gets the widest bounds, so that no shortlist passes it over.
#include "page_pairs.wgsl"

fn run(group: u32) {
  if !find_pages(group) { return; }
  let finite = source_is_finite();
  if thread >= args.x.cols { return; }
  var least = x_at(first_source, thread);
  var greatest = least;
  for (var token = 1u; token < args.page_tokens; token++) {
    let value = x_at(first_source + token, thread);
    least = min(least, value);
    greatest = max(greatest, value);
  }
  pool_set(pool_page, thread, select(-F16_MAX, least, finite));
  pool_set(pool_page, args.x.cols + thread, select(F16_MAX, greatest, finite));
}
