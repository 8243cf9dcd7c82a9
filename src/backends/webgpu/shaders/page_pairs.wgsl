// Finds the page of x that a workgroup compresses, and the row of the pool that it becomes.
#include "main.wgsl"

var<private> first_source: u32;
var<private> pool_page: u32;
var<workgroup> both_in_range: bool;

// `index` counts the heads of the listed pages. False if that page is to be skipped.
fn find_pages(index: u32) -> bool {
  let source = sources_bits(0u, index / args.kv_heads);
  let destination = targets_bits(0u, index / args.kv_heads);
  first_source = (source * args.kv_heads + index % args.kv_heads) * args.page_tokens;
  pool_page = destination * args.kv_heads + index % args.kv_heads;
  if thread == 0u {
    both_in_range = source < args.x.rows / args.kv_heads / args.page_tokens &&
                    destination < args.pool.rows / args.kv_heads;
  }
  return workgroupUniformLoad(&both_in_range);
}
