// How the products for many tokens divide their work. A workgroup makes the sums of TILE_TOKENS
// tokens and TILE_QUADS quads, and a thread those of TOKENS tokens and one quad. Neighbouring
// threads share their tokens, which workgroup memory thus broadcasts, and write side by side.
#include "main.wgsl"
#include "epilogue.wgsl"

alias Sums = array<vec4f, TOKENS>;

// Tiles with the same weights run together, so that those are read from memory once.
fn first_token(group: u32) -> u32 { return group % args.token_tiles * TILE_TOKENS; }
fn first_quad(group: u32) -> u32 { return group / args.token_tiles * TILE_QUADS; }

// Within the tile.
fn own_token(t: u32) -> u32 { return thread / TILE_QUADS * TOKENS + t; }
fn own_quad() -> u32 { return thread % TILE_QUADS; }

fn finish_tile(group: u32, sums: Sums) {
  unroll t < TOKENS {
    finish(first_token(group) + own_token(t), first_quad(group) + own_quad(), sums[t]);
  }
}
