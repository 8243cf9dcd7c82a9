// The row and the word of $ that hold four scales of an index vector, as formats/scale_grid.h
// finds them.
fn $_place(row: u32, head: u32, quad: u32) -> vec2u {
#if TILED
  return vec2u(head * (args.$.rows / $_HEADS) + row / 128u,
               quad * 128u + row % 32u * 4u + row / 32u % 4u);
#else
  return vec2u(row, head * $_QUADS + quad);
#endif
}

// For a pool, which has a row for each block: the word that holds four scales of one of its keys.
fn $_word_in_block(key: u32, quad: u32) -> u32 {
#if TILED
  return $_place(key, 0u, quad).y;
#else
  return key * $_QUADS + quad;
#endif
}

fn $_quad(row: u32, head: u32, quad: u32) -> u32 {
  let place = $_place(row, head, quad);
  return $_bits(place.x, place.y);
}
