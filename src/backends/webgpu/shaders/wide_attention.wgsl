#include "flash.wgsl"

fn find_key(index: u32) -> Key {
  return Key(index, NONE);
}

fn run(group: u32) {
  let first = group * TOKENS;
  attend(Queries(first, min(args.q.rows - first, TOKENS), 0u, 1u), 0u, args.keys.rows, 0u);
}
