// Where a product finds its tokens and quads. In a grouped one, each tile of tokens is a *run*: a
// row of `runs`, which holds an expert and then some of its pairs, or NONE.

#if runs
var<workgroup> found_expert: u32;
// Of the expert's first quad in this piece of the weights. It wraps around if that is before it.
var<private> expert_start: u32;

// False if the tile has nothing to do. Every thread of the workgroup calls it first.
fn enter_tile(tile: u32) -> bool {
  if thread == 0u { found_expert = runs_bits(tile, 0u); }
  let expert = workgroupUniformLoad(&found_expert);
  let first = expert * args.expert_quads;
  expert_start = first - args.first_quad;
  return expert != NONE && first < args.first_quad + args.weights.rows &&
         first + args.expert_quads > args.first_quad;
}

fn y_token(token: u32) -> u32 {
  let length = args.runs.cols - 1u;
  return runs_bits(token / length, 1u + token % length);
}
fn x_token(token: u32) -> u32 { return min(y_token(token) / args.token_pairs, args.x.rows - 1u); }
fn piece_quad(quad: u32) -> u32 { return expert_start + quad; }
fn matrix_quad(quad: u32) -> u32 { return quad; }
fn own_expert() -> u32 { return (expert_start + args.first_quad) / args.expert_quads; }
#else
fn enter_tile(tile: u32) -> bool { return true; }
fn y_token(token: u32) -> u32 { return token; }
fn x_token(token: u32) -> u32 { return token; }
fn piece_quad(quad: u32) -> u32 { return quad; }
fn matrix_quad(quad: u32) -> u32 { return args.first_quad + quad; }
fn own_expert() -> u32 { return 0u; }
#endif
