// The decoding of every weight format, for the four rows of a quad at once. layout.h says where
// the bits lie. Fetching is apart from decoding, so that a kernel can work while it waits.
//
//   weight = (scale · level + offset) · row scale
#include "runs.wgsl"

// The bits that hold columns 4j to 4j + 3 of a chunk.
#if CODE == f32
alias Codes = array<vec4u, 4>;
#else
alias Codes = array<vec4u, 2>;
#endif

fn fetch_plane(quad: u32, chunk: u32, plane: u32) -> vec4u {
  return weights_vector(piece_quad(quad), plane * args.chunks + chunk);
}

#if CODE == grid
fn fetch_narrow(quad: u32, at: u32, index: u32, width: u32) -> vec4u {
  let words = weights_vector(piece_quad(quad), at / 4u + index * width / 32u);
  return (words >> vec4u(index * width % 32u)) & vec4u((1u << width) - 1u);
}

// The index of the point, and the signs.
fn fetch_codes(quad: u32, chunk: u32, j: u32) -> Codes {
  let point = 8u / POINT_WORDS * chunk + j / POINT_WORDS;
  var codes: Codes;
  codes[0] = fetch_narrow(quad, 0u, point, 8u);
#if INDEX_HIGH_BITS
  codes[0] |= fetch_narrow(quad, args.highs_at, point, INDEX_HIGH_BITS) << vec4u(8u);
#endif
#if SIGNS
  codes[1] = weights_vector(piece_quad(quad), args.signs_at / 4u + chunk);
#endif
  return codes;
}
#else
fn fetch_codes(quad: u32, chunk: u32, j: u32) -> Codes {
  let first = j * LOW_BITS / 8u;
  var codes: Codes;
  codes[0] = fetch_plane(quad, chunk, first);
#if CODE == f32
  unroll i < 3 { codes[i + 1u] = fetch_plane(quad, chunk, first + i + 1u); }
#elif DENSE
  codes[1] = fetch_plane(quad, chunk, first + 1u);
#elif HIGH_BITS
  codes[1] = fetch_plane(quad, chunk, LOW_BITS + j * HIGH_BITS / 8u);
#endif
  return codes;
}
#endif

// The stored scales and offsets of a group and of its super-group.
struct Fields {
  scale: vec4u,
  offset: vec4u,
  supers: vec4u,
}

fn fetch_fields(quad: u32, col: u32) -> Fields {
  var fields: Fields;
#if SCALE == odd4
  fields.scale = fetch_narrow(quad, args.groups_at, col / GROUP, 4u);
#else
  let first = args.groups_at + col / GROUP * (SCALE_WORDS + OFFSET_WORDS);
  unroll i < SCALE_WORDS { fields.scale[i] = weights_word(piece_quad(quad), first + i); }
  unroll i < OFFSET_WORDS { fields.offset[i] = weights_word(piece_quad(quad), first + SCALE_WORDS + i); }
#endif
  let supers = args.supers_at + col / 256u * SUPER_WORDS;
  if SUPER_WORDS == 4u {
    fields.supers = weights_vector(piece_quad(quad), supers / 4u);
  } else {
    unroll i < SUPER_WORDS { fields.supers[i] = weights_word(piece_quad(quad), supers + i); }
  }
  return fields;
}

fn scales_of(fields: Fields) -> vec4f {
  let bytes = unpack4xU8(fields.scale.x);
#if SCALE == none
  return vec4f(1.0);
#elif SCALE == f16
  return f16_scales(fields.scale.xy);
#elif SCALE == f32
  return bitcast<vec4f>(fields.scale);
#elif SCALE == e8m0
  let subnormal = vec4u(0x200000u) << bytes;
  return bitcast<vec4f>(select((bytes - 1u) << vec4u(23u), subnormal, bytes < vec4u(2u)));
#elif SCALE == ue4m3
  // 0x7F is zero, and with the unused top bit it is 480.
  let size = bytes & vec4u(0x7Fu);
  let last = select(vec4f(), vec4f(240.0), bytes > size);
  return select(0.5 * e4m3_values(size), last, size == vec4u(0x7Fu));
#elif SCALE == sub4
  return f16_scales(fields.supers.xy) * vec4f(bytes & vec4u(15u));
#elif SCALE == sub8
  return f16_scales(fields.supers.xy) * vec4f(unpack4xI8(fields.scale.x));
#elif SCALE == odd4
  return f16_scales(fields.supers.xy) * args.unit * vec4f(2u * fields.scale + 1u);
#endif
}

fn stored_offsets(fields: Fields) -> vec4f {
  let bytes = vec4f(unpack4xU8(fields.offset.x));
#if OFFSET == none
  return vec4f();
#elif OFFSET == f16
  return f16_scales(fields.offset.xy);
#elif OFFSET == sub4
  return -f16_scales(fields.supers.zw) * vec4f(unpack4xU8(fields.scale.x) >> vec4u(4u));
#elif OFFSET == sub8
  return -f16_scales(fields.supers.zw) * bytes;
#elif OFFSET == zero_u8
  return -scales_of(fields) * bytes;
#elif OFFSET == zero_f32
  return -scales_of(fields) * bitcast<vec4f>(fields.offset);
#endif
}

// Codes of 8 bits are stored LOWERED, to fit int8.
fn offsets_of(fields: Fields) -> vec4f {
#if LOWERED
  return stored_offsets(fields) + f32(LOWERED) * scales_of(fields);
#else
  return stored_offsets(fields);
#endif
}

fn row_scales(quad: u32) -> vec4f {
  return bitcast<vec4f>(weights_vector(piece_quad(quad), args.weights.cols / 4u - 1u));
}

#if DENSE
// A column of the result is one column of the four rows.
fn decode(codes: Codes, j: u32, fields: Fields) -> mat4x4f {
#if CODE == f32
  return mat4x4f(bitcast<vec4f>(codes[0]), bitcast<vec4f>(codes[1]), bitcast<vec4f>(codes[2]),
                 bitcast<vec4f>(codes[3]));
#else
  var rows: mat4x4f;
  unroll row < 4 {
#if CODE == f16
    rows[row] = f16_pairs(vec2u(codes[0][row], codes[1][row]));
#else
    rows[row] = bf16_pairs(vec2u(codes[0][row], codes[1][row]));
#endif
  }
  return transpose(rows);
#endif
}
#elif CODE == e4m3
fn decode(codes: Codes, j: u32, fields: Fields) -> mat4x4f {
  var columns: mat4x4f;
  unroll i < 4 { columns[i] = scales_of(fields) * e4m3_values((codes[0] >> vec4u(8u * i)) & vec4u(255u)); }
  return columns;
}
#else
const EACH_BYTE = 0x01010101u;

fn part_of(words: vec4u, j: u32, width: u32) -> vec4u {
  return (words >> vec4u(j * width % 8u)) & vec4u(EACH_BYTE * ((1u << width) - 1u));
}

// For each row, four int8 that are the levels plus ZERO.
fn raised_levels(codes: Codes, j: u32) -> vec4u {
#if CODE == grid
  var bytes: vec4u;
  unroll row < 4 { bytes[row] = grid_word(0u, POINT_WORDS * codes[0][row] + j % POINT_WORDS); }
#if SIGNS
  // ZERO is 64, so a byte's opposite is 128 less it.
  let negative = part_of(codes[1], j, 1u);
  bytes = (bytes ^ (127u * negative)) + negative;
#endif
#else
  var bytes = part_of(codes[0], j, LOW_BITS);
#if HIGH_BITS
  bytes |= part_of(codes[1], j, HIGH_BITS) << vec4u(LOW_BITS);
#endif
#endif
#if CODE == sign
  bytes *= 2u;
#elif CODE == table
  var found = vec4u();
  unroll i < 4 {
    let code = bytes >> vec4u(8u * i);
    let odd = (code & vec4u(4u)) != vec4u();
    let word = select(select(vec4u(TABLE_0), vec4u(TABLE_1), odd),
                      select(vec4u(TABLE_2), vec4u(TABLE_3), odd), (code & vec4u(8u)) != vec4u());
    found |= ((word >> (8u * (code & vec4u(3u)))) & vec4u(255u)) << vec4u(8u * i);
  }
  bytes = found;
#endif
  return bytes;
}

// Subtracts from each byte with 128 added, so that none borrows from the next.
fn levels(codes: Codes, j: u32) -> vec4u {
#if ZERO
  return (raised_levels(codes, j) + (128u - ZERO) * EACH_BYTE) ^ vec4u(128u * EACH_BYTE);
#else
  return raised_levels(codes, j);
#endif
}

fn decode(codes: Codes, j: u32, fields: Fields) -> mat4x4f {
  let bytes = bitcast<vec4i>(levels(codes, j));
  var columns: mat4x4f;
  unroll i < 4 {
    columns[i] = scales_of(fields) * vec4f(extractBits(bytes, 8u * i, 8u)) + offsets_of(fields);
  }
  return columns;
}

fn int8_products(rows: vec4u, four: u32) -> vec4i {
  return vec4i(dot4I8Packed(rows.x, four), dot4I8Packed(rows.y, four), dot4I8Packed(rows.z, four),
               dot4I8Packed(rows.w, four));
}
#endif
