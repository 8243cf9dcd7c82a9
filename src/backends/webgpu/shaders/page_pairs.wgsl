// Finds the page of x that a workgroup compresses, and the row of the pool that it becomes.
#include "main.wgsl"

var<private> first_source: u32;
var<private> pool_page: u32;
var<workgroup> both_in_range: bool;
var<workgroup> spoiled: atomic<u32>;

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

// Whether the whole of that page of x is. Every thread must ask.
fn source_is_finite() -> bool {
  if thread == 0u { atomicStore(&spoiled, 0u); }
  workgroupBarrier();
  for (var i = thread; i < args.page_tokens * args.x.cols; i += THREADS) {
    let bits = x_bits(first_source + i / args.x.cols, i % args.x.cols);
    if !is_finite_f16(bits) { atomicStore(&spoiled, 1u); }
  }
  workgroupBarrier();
  return atomicLoad(&spoiled) == 0u;
}
