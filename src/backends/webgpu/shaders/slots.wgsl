// The row of the cache for one head of a token, or NONE if its slot is outside the pool.
fn cache_row(token: u32, head: u32) -> u32 {
  let slot = slots_bits(0u, token);
  let row = (slot / args.page_tokens * args.kv_heads + head) * args.page_tokens +
            slot % args.page_tokens;
  return select(NONE, row, slot < args.keys.rows / args.kv_heads);
}

fn cached_pair(first: f32, second: f32) -> vec2u {
  return vec2u(cached_bits(first), cached_bits(second));
}
