// A thread for each channel.
#include "page_pairs.wgsl"

fn run(group: u32) {
  if !find_pages(group) { return; }
  if thread >= args.x.cols { return; }
  var least = x_at(first_source, thread);
  var greatest = least;
  for (var token = 1u; token < args.page_tokens; token++) {
    let value = x_at(first_source + token, thread);
    least = min(least, value);
    greatest = max(greatest, value);
  }
  pool_set(pool_page, thread, least);
  pool_set(pool_page, args.x.cols + thread, greatest);
}
