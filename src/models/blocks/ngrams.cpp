#include "models/blocks/ngrams.h"

namespace packdot {

NgramBlock::NgramBlock(WeightLoader& loader, int layer)
    : streams_(loader.spec().streams.count), dilation_(loader.spec().ngrams.longest) {
  using enum TensorRole;
  const int taps = loader.spec().ngrams.taps;
  keys_and_value_ = loader.upload(loader.read(layer, {NgramKey, NgramValue}));
  key_norm_ = loader.upload_norm(NgramKeyNorm, layer, streams_);
  query_norm_ = loader.upload_norm(NgramQueryNorm, layer, streams_);
  convolution_norm_ = loader.upload_norm(NgramConvolutionNorm, layer, streams_);
  taps_ = loader.upload(by_tap(loader.floats(NgramConvolution, layer), taps), taps);
}

void NgramBlock::add(ProgramBuilder& builder, ForwardPass& pass, const Tensor& streams) const {
  const ProgramBuilder::Scope scope(builder);
  const float eps = keys_and_value_.eps;
  const Tensor both = builder.temporary(streams.rows, keys_and_value_.rows());
  const Tensor keys = both.slice_cols(0, streams.cols);
  const Tensor value = both.slice_cols(streams.cols, streams.cols / streams_);
  const Tensor spare = builder.temporary(streams.rows, streams.cols);
  const Tensor gates = builder.temporary(streams.rows, streams_);
  keys_and_value_.add(builder, pass.ngrams, both);
  builder.add(RmsNorm{keys, keys, {key_norm_, eps}});
  builder.add(RmsNorm{streams, spare, {query_norm_, eps}});
  builder.add(MatchStreams{keys, spare, gates});
  builder.add(AddToStreams{.x = value, .gates = gates, .y = spare});
  builder.add(WeightedSum{.x = streams, .y = streams, .z = spare});
  builder.add(RmsNorm{spare, spare, {convolution_norm_, eps}});
  pass.convolve(builder, {spare, taps_, dilation_, streams, streams});
}

}  // namespace packdot
