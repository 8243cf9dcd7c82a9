// How the products for many tokens divide their work. A workgroup makes TILE_TOKENS by TILE_QUADS
// sums, and a thread TOKENS by QUADS of them. Neighbouring threads share their tokens, so those
// are broadcast from workgroup memory, and their outputs are neighbours.
#include "main.wgsl"
#include "epilogue.wgsl"

const QUAD_LANES = TILE_QUADS / QUADS;

alias Sums = array<array<vec4f, QUADS>, TOKENS>;

// Tiles with the same weights run together, so that those are read from memory once.
fn first_token(group: u32) -> u32 { return group % args.token_tiles * TILE_TOKENS; }
fn first_quad(group: u32) -> u32 { return group / args.token_tiles * TILE_QUADS; }

// Within the tile.
fn own_token(t: u32) -> u32 { return thread / QUAD_LANES * TOKENS + t; }
fn own_quad(q: u32) -> u32 { return thread % QUAD_LANES + q * QUAD_LANES; }

fn finish_tile(group: u32, sums: Sums) {
  unroll t < TOKENS {
    unroll q < QUADS {
      finish(first_token(group) + own_token(t), first_quad(group) + own_quad(q), sums[t][q]);
    }
  }
}
