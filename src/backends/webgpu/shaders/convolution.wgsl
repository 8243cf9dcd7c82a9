// A product whose tokens are the pixels under the taps, gathered as they are needed.
#include "float_tile.wgsl"

// The row of x under a tap, or NONE. x and y may start at later lines of their pictures.
fn source_of(pixel: u32, tap: u32) -> u32 {
  let place = vec2u(pixel % args.width, args.first_line + pixel / args.width) +
              vec2u(tap % SIDE, tap / SIDE) - SIDE / 2u;
  let inside = tap < SIDE * SIDE && all(place < vec2u(args.width, args.height));
  return select(NONE, place.y / ZOOM * (args.width / ZOOM) + place.x / ZOOM - args.first_source,
                inside);
}

fn activated(values: vec4f) -> vec4f {
#if SILU
  return silu(values);
#else
  return values;
#endif
}

fn fetch_token(pixel: u32, col: u32) -> vec4f {
#if WHOLE_FOURS
  let source = source_of(pixel, col / CHANNELS);
  var four = x_four(select(source, 0u, source == NONE), col % CHANNELS);
#if factors
  four = four * factors_four(0u, col % CHANNELS) + factors_four(1u, col % CHANNELS);
#endif
  return select(activated(four), vec4f(), source == NONE);
#else
  var four: vec4f;
  var inside: vec4<bool>;
  unroll i < 4 {
    let source = source_of(pixel, (col + i) / CHANNELS);
    let channel = (col + i) % CHANNELS;
    inside[i] = source != NONE;
    four[i] = x_at(select(0u, source, inside[i]), channel);
#if factors
    four[i] = four[i] * factors_at(0u, channel) + factors_at(1u, channel);
#endif
  }
  return select(vec4f(), activated(four), inside);
#endif
}
