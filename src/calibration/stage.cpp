#include "calibration/stage.h"

#include <algorithm>
#include <numeric>

#include "families/tensor_table.h"
#include "io/recipe.h"
#include "runtime/transfer.h"

namespace packdot::calibration {
namespace {

bool belongs_to(Part part, const ModelSpec& spec, const TensorSpec& tensor) {
  using enum TensorRole;
  using Kind = Part::Kind;
  switch (tensor.role) {
    case Embedding:
    case Head: return false;
    case LayerEmbeddings:
      return part.kind == Kind::LayerInputs ||
             (part.kind == Kind::Mixer && part.layer == spec.ngrams.layer);
    case LayerProjection: return part.kind == Kind::LayerInputs;
    case OutputStreamDown:
    case OutputStreamUp: return part.kind == Kind::Ending;
    default:
      return tensor.layer == part.layer &&
             part.kind == (tensor.role < FeedForwardNorm ? Kind::Mixer : Kind::FeedForward);
  }
}

}  // namespace

std::vector<Part> parts_of(const ModelSpec& spec) {
  using Kind = Part::Kind;
  std::vector<Part> parts;
  if (spec.layer_input_width > 0) parts.push_back({Kind::LayerInputs});
  for (int layer = 0; layer < spec.layers; ++layer) {
    parts.push_back({Kind::Mixer, layer});
    parts.push_back({Kind::FeedForward, layer});
  }
  if (spec.streams.count > 1) parts.push_back({Kind::Ending});
  return parts;
}

Stage::Stage(const Subject& subject, Part part)
    : subject_(subject), device_(subject.products.device()), part_(part) {
  for (const TensorSpec& tensor : tensor_table(subject.spec)) {
    const std::string name = weight_name(tensor.role, tensor.layer);
    if (belongs_to(part, subject.spec, tensor) && is_quantised(*subject.checkpoint.find(name)))
      weights_[name] = subject.products.quick(subject.read(name));
  }
  products_ = loaded().products;
}

void Stage::replace(const Weights& some) {
  for (const auto& [name, matrix] : some) weights_.at(name) = matrix;
  loaded_.reset();
}

const StageOps& Stage::loaded() {
  return loaded_ ? *loaded_ : loaded_.emplace(subject_, part_, weights_);
}

void Stage::upload_chunk(const Stream& stream, int64_t first) {
  const StageOps& own = loaded();
  const int64_t length = subject_.chunk_length;
  const auto give = [&](const Tensor& to, const Floats& all) {
    upload(device_, to, all.middleRows(first, length));
  };
  give(own.residual, stream.residual);
  if (own.layer_inputs) give(own.layer_inputs, *stream.layer_inputs);
  if (own.pass.borrowed.tensor()) give(own.pass.borrowed, *stream.caches.at(own.pass.lender));
  // Either table has its rows in the order of the text.
  if (own.pass.ids) {
    std::vector<int32_t> rows(length);
    std::iota(rows.begin(), rows.end(), static_cast<int32_t>(first));
    device_.upload(own.pass.ids, std::as_bytes(std::span(rows)));
  }
  if (own.pass.ngrams) {
    const int heads = subject_.spec.ngrams.heads();
    const PackedMatrix& table = weights_.at(weight_name(TensorRole::LayerEmbeddings));
    upload(device_, own.pass.ngrams, floats_of(slice_rows(table, first * heads, length * heads)));
  }
}

void Stage::for_each_chunk(const Stream& stream, std::vector<Op> ops,
                           const std::function<void(int64_t)>& after) {
  const Program program = device_.record(std::move(ops));
  for (int64_t first = 0; first < stream.residual.rows(); first += subject_.chunk_length) {
    upload_chunk(stream, first);
    program.run();
    after(first);
  }
}

void Stage::run_tapped(const Stream& stream, size_t end, std::span<const Tap> taps,
                       const std::function<void(int64_t)>& after) {
  const StageOps& own = loaded();
  const int64_t length = subject_.chunk_length;
  std::vector<Op> ops;
  size_t next = 0;
  const auto add_ops_before = [&](size_t place) {
    for (; next < place; ++next) ops.push_back(own.ops[next]);
  };
  // Later ops use the same memory again, so what is tapped is copied at once.
  std::vector<std::pair<Buffer, Floats*>> copies;
  const auto copy = [&](size_t place, const Tensor& from, Floats* to) {
    if (to == nullptr) return;
    add_ops_before(place);
    copies.emplace_back(device_.allocate(DType::F32, from.rows, from.cols), to);
    ops.emplace_back(WeightedSum{from, copies.back().first});
    to->resize(stream.residual.rows(), from.rows / length * from.cols);
  };
  for (const Tap& tap : taps) {
    const StageOps::Place& place = own.places[tap.product];
    copy(place.first, place.x, tap.input);
    copy(place.end, place.y, tap.result);
  }
  add_ops_before(end);
  for_each_chunk(stream, std::move(ops), [&](int64_t first) {
    for (const auto& [from, to] : copies) download(device_, from, to->middleRows(first, length));
    after(first);
  });
  for (const Tap& tap : taps) {
    const Norm& norm = own.places[tap.product].norm;
    if (tap.input != nullptr && norm.weight)
      normalize_rows(*tap.input, to_host(device_, norm.weight), norm.eps,
                     subject_.products.threads());
  }
}

void Stage::run(Stream& stream, std::span<const Tap> taps, const Attend& attend) {
  const StageOps& own = loaded();
  const int64_t tokens = stream.residual.rows(), length = subject_.chunk_length;
  const Tensor& lent = own.pass.lent;
  Floats result(tokens, own.result.cols), cache(tokens, lent.cols);
  const auto append = std::ranges::find_if(
      own.ops, [&](const Op& op) { return attend && std::holds_alternative<KvAppend>(op); });
  run_tapped(stream, append - own.ops.begin(), taps, [&](int64_t first) {
    if (append != own.ops.end()) {
      attend(std::get<KvAppend>(append[0]), std::get<Attention>(append[1]));
      for (const Op& op : std::span(append + 2, own.ops.end())) device_.run(op);
    }
    download(device_, own.result ? own.result : own.residual,
             (own.result ? result : stream.residual).middleRows(first, length));
    if (lent) download(device_, lent, cache.middleRows(first, length));
  });
  if (lent) stream.caches[own.pass.lender] = std::make_shared<const Floats>(std::move(cache));
  if (part_.kind == Part::Kind::LayerInputs) {
    stream.layer_inputs = std::make_shared<const Floats>(std::move(result));
  } else if (part_.kind == Part::Kind::Ending) {
    stream.residual = std::move(result);
  }
}

void Stage::peek(const Stream& stream, const Tap& tap) {
  run_tapped(stream, 0, {&tap, 1}, [](int64_t) {});
}

Stage::Choices Stage::choose(const Stream& stream, size_t product) {
  const StageOps& own = loaded();
  const auto experts = own.ops.begin() + static_cast<ptrdiff_t>(own.places[product].first);
  const Route& route = *std::get<Experts>(*experts).route;
  std::vector<Op> ops(own.ops.begin(), experts);
  ops.emplace_back(route);
  Choices choices;
  choices.experts.resize(stream.residual.rows(), route.experts.cols);
  choices.shares.resize(stream.residual.rows(), route.experts.cols);
  for_each_chunk(stream, std::move(ops), [&](int64_t first) {
    device_.download(route.experts,
                     std::as_writable_bytes(std::span(choices.experts.row(first).data(),
                                                      route.x.rows * route.experts.cols)));
    download(device_, route.shares, choices.shares.middleRows(first, route.x.rows));
  });
  return choices;
}

bool Stage::only_adds(size_t product) {
  const StageOps& own = loaded();
  const StageOps::Place& place = own.places[product];
  return place.end == own.ops.size() && place.y.memory == own.residual.memory &&
         std::holds_alternative<Linear>(own.ops.back()) && !own.pass.ngrams &&
         !own.pass.lent.tensor();
}

void Stage::add_product(Stream& stream, size_t product, const Floats& input) {
  const StageOps& own = loaded();
  const int64_t length = subject_.chunk_length;
  const Buffer x = device_.allocate(DType::F32, length, input.cols());
  Linear op = std::get<Linear>(own.ops[own.places[product].first]);
  op.x = x;
  const Program program = device_.record({op});
  for (int64_t first = 0; first < input.rows(); first += length) {
    upload(device_, x, input.middleRows(first, length));
    upload_chunk(stream, first);
    program.run();
    download(device_, own.residual, stream.residual.middleRows(first, length));
  }
}

}  // namespace packdot::calibration
