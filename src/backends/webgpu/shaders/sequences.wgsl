// Cuts a ragged batch into tiles of up to TOKENS queries of one sequence. The host does not know
// the lengths, so it gives each sequence a tile to spare. Padding rows are one more sequence, with
// no keys. Rows count from `args.first_row`, and whatever the indices hold, they stay in range.

struct Tile {
  first: u32,
  count: u32,
  // The sequence's entries in the page table, and the keys that they hold.
  table_row: u32,
  first_entry: u32,
  keys: u32,
  // The keys that the first query would see in a sequence without end.
  reach: i32,
}

var<workgroup> found_tile: Tile;

fn bounded(bits: u32) -> i32 {
  return clamp(i32(bits), -(1 << 30), 1 << 30);
}

fn first_row_of(sequence: u32) -> u32 {
  let row = bounded(query_starts_bits(0u, sequence)) - i32(args.first_row);
  return select(args.rows, u32(clamp(row, 0, i32(args.rows))), sequence < args.query_starts.cols);
}

fn first_tile_of(sequence: u32) -> u32 {
  return first_row_of(sequence) / TOKENS + select(sequence, 0u, TOKENS == 1u);
}

fn describe_tile(index: u32) -> Tile {
  var s = 0u;
  for (var end = args.query_starts.cols; end - s > 1u;) {
    let middle = (s + end) / 2u;
    if first_tile_of(middle) <= index { s = middle; } else { end = middle; }
  }
  var tile: Tile;
  tile.first = min(first_row_of(s) + (index - first_tile_of(s)) * TOKENS, args.rows);
  tile.count = min(max(first_row_of(s + 1u), tile.first) - tile.first, TOKENS);
#if table
  if s + 1u == args.query_starts.cols { return tile; }
#if key_starts
  let entries = i32(args.table.cols);
  let first = clamp(i32(page_starts_bits(0u, s)), 0, entries);
  let pages = u32(clamp(i32(page_starts_bits(0u, s + 1u)), first, entries) - first);
  let ends = vec2i(i32(key_starts_bits(0u, s)), i32(key_starts_bits(0u, s + 1u)));
  tile.first_entry = u32(first);
  tile.keys = min(u32(max(ends.x, ends.y) - ends.x), pages * PAGE_TOKENS);
#else
  tile.table_row = s;
  tile.keys = min(u32(max(i32(lengths_bits(0u, s)), 0)), args.table.cols * PAGE_TOKENS);
#endif
  let row = i32(args.first_row + tile.first);
#if query_offsets
  let reach = bounded(query_offsets_bits(0u, s)) + row - bounded(query_starts_bits(0u, s)) + 1;
#else
  let reach = i32(tile.keys) + row - bounded(query_starts_bits(0u, s + 1u)) + 1;
#endif
  tile.reach = select(i32(tile.keys), reach, args.causal != 0u);
#endif
  return tile;
}

// Through workgroup memory, which tells the compiler that barriers may depend on it.
fn find_tile(index: u32) -> Tile {
  if thread == 0u { found_tile = describe_tile(index); }
  return workgroupUniformLoad(&found_tile);
}

// For a token of the tile.
fn visible_keys(tile: Tile, token: u32) -> u32 {
  return select(0u, u32(clamp(tile.reach + i32(token), 0, i32(tile.keys))), token < tile.count);
}
