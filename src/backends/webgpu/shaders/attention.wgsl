// Paged attention over the exact pool or, with PACKED, the compressed one. A workgroup takes a tile
// of queries and one of `args.splits` runs of their keys.
#include "flash.wgsl"
#include "bases.wgsl"
#include "sequences.wgsl"

var<private> own_tile: Tile;
var<private> own_list: u32;

// How many of the first `visible` keys have left the window.
fn hidden_keys(visible: u32) -> u32 {
  return visible - min(visible, args.window);
}

// The place in the sequence of the index-th key to visit, or NONE.
fn position_of(index: u32) -> u32 {
#if selected
  let entry = own_list * (args.selected.cols / args.lists) + index / args.block_tokens;
  let block = selected_bits(own_tile.first, entry);
  return select(NONE, block * args.block_tokens + index % args.block_tokens,
                block < ceil_div(own_tile.keys, args.block_tokens));
#else
  return hidden_keys(visible_keys(own_tile, 0u)) + index;
#endif
}

fn find_key(index: u32) -> Key {
  var key = Key(NONE, 0u);
#if table
  let position = position_of(index);
  if position >= own_tile.keys { return key; }
  let place = position / PAGE_TOKENS;
  var page = table_bits(own_tile.table_row, own_tile.first_entry + place);
  let has_exact = page < args.exact_count;
#if packed_table
  let packed_page = packed_table_bits(own_tile.table_row, own_tile.first_entry + place);
  let has_packed = packed_page < args.packed_count;
#else
  let has_packed = false;
#endif
  unroll t < TOKENS {
    let visible = visible_keys(own_tile, t);
    let recent = (visible - 1u) / PAGE_TOKENS - place <= args.exact_pages;
    let reads_exact = has_exact && (recent || !has_packed);
    let seen = position >= hidden_keys(visible) && position < visible;
#if PACKED
    key.tokens |= u32(seen && has_packed && !reads_exact) << t;
#else
    key.tokens |= u32(seen && reads_exact) << t;
#endif
  }
#if PACKED
  page = packed_page;
#endif
  let kv_head = own_list / (args.lists / args.kv_heads);
  key.row = (page * args.kv_heads + kv_head) * PAGE_TOKENS + position % PAGE_TOKENS;
#endif
  return key;
}

fn run(group: u32) {
  let split = group % args.splits;
  let head_tile = group / args.splits % args.head_tiles;
  let rest = group / args.splits / args.head_tiles;
  // The last queries see the most keys, so they start first.
  let tile = find_tile(args.tiles - 1u - rest / args.lists);
  if tile.count == 0u { return; }
  own_tile = tile;
  own_list = rest % args.lists;

  let sharing = args.q.cols / HEAD_SIZE / args.lists;
  let own = Queries(tile.first, tile.count, rest % args.lists * sharing + head_tile * HEADS,
                    min(sharing - head_tile * HEADS, HEADS));
#if selected
  let count = args.selected.cols / args.lists * args.block_tokens;
#else
  let count = visible_keys(tile, tile.count - 1u) - hidden_keys(visible_keys(tile, 0u));
#endif
  let each = ceil_div(count, args.splits * THREADS) * THREADS;
  attend(own, split * each, min(split * each + each, count), args.first_part + split);
}
