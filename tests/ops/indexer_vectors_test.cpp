// Runs the files that tests/vectors/indexer/README.md describes, on every device.
#include <algorithm>
#include <cmath>

#include "core/floats.h"
#include "core/math.h"
#include "formats/fp4.h"
#include "formats/vector_file.h"
#include "ops/harness.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;

class indexer_vectors : public OnEveryDevice {
 protected:
  void for_each_file(VectorFile::Types types, const std::function<void()>& test) {
    for (const VectorFile& file :
         VectorFile::all("indexer", {"scores", "topk", "quantise", "pipeline"}, types)) {
      SCOPED_TRACE(file.name());
      file_ = &file;
      stage_.emplace(device());
      test();
    }
  }

  bool has(const std::string& name) const { return file_->tensors().contains(name); }
  int64_t extent(const std::string& name, int axis) const { return file_->shape(name).at(axis); }
  int number(const std::string& key) const { return static_cast<int>(file_->number(key)); }
  Fp4Format format() const { return parse_fp4_format(file_->metadata().at("format")); }

  /// A matrix whose rows are the first `row_axes` axes.
  Array array(const std::string& name, size_t row_axes) const {
    const StoredTensor& stored = file_->tensors().at(name);
    const std::map<std::string, DType> types = {
        {"f32", F32}, {"f16", F16}, {"i32", I32}, {"u8", U8}};
    Array array = {types.at(stored.type), element_count(std::span(stored.shape).first(row_axes)),
                   element_count(std::span(stored.shape).subspan(row_axes))};
    const auto take = [&](const auto& values) {
      array.values.assign(values.begin(), values.end());
    };
    if (is_float(array.type)) take(file_->floats(name));
    if (array.type == I32) take(file_->elements<int32_t>(name));
    if (array.type == U8) take(file_->elements<uint8_t>(name));
    return array;
  }
  Tensor in(const std::string& name, size_t row_axes = 0) {
    const Array values = array(name, row_axes);
    return values.cols == 0 ? Tensor{nullptr, values.type, values.rows} : stage_->in(values);
  }
  Tensor out(DType type, int64_t rows, int64_t cols) {
    return stage_->out(Array::poison(type, rows, cols));
  }
  void expect_equal(const Tensor& actual, const std::string& name) const {
    EXPECT_EQ(stage_->read(actual).values, array(name, 0).values) << name;
  }
  /// `allowed` takes an element's number and its expected value.
  void expect_near(const Tensor& actual, const std::string& name, const auto& allowed) const {
    const std::vector<double> got = stage_->read(actual).values;
    const std::vector<double> want = array(name, 0).values;
    ASSERT_EQ(got.size(), want.size()) << name;
    for (size_t i = 0; i < got.size(); ++i) {
      if (std::isinf(want[i])) {
        ASSERT_EQ(got[i], want[i]) << name << " at " << i;
      } else {
        ASSERT_NEAR(got[i], want[i], allowed(i, want[i])) << name << " at " << i;
      }
    }
  }

  Tensor reordered(const Tensor& scales, const IndexVectors& like, ScaleLayout layout) {
    const IndexFormat to = {format(), layout};
    const ScalesShape shape = scales_shape(to, like.codes.rows, like.heads());
    const Tensor y = out(U8, shape.rows, shape.cols);
    device().run(ReorderScales{scales, y, to});
    return y;
  }

  BlockScores scoring(const std::string& prefix, ScaleLayout layout) {
    BlockScores op = {.q = {in(prefix + "q", 1), in(prefix + "q_scale", 1)},
                      .index = {{in(prefix + "k", 3), in(prefix + "k_scale", 3)},
                                static_cast<int>(extent(prefix + "k", 1))},
                      .format = {format(), layout},
                      .query_starts = in("cu_seqlens_q"),
                      .ragged = {in("cu_seqlens_k"), in("cu_page_offsets"), in("kv_indices")},
                      .causal = file_->json("causal"),
                      .query_offsets = has("qo_offset") ? in("qo_offset") : Tensor()};
    op.y = out(F32, op.q.heads() * ceil_div(number("max_seqlen_k"), kBlockTokens), op.q.codes.rows);
    if (layout == ScaleLayout::Preordered) {
      for (IndexVectors* each : {&op.q, &op.index.keys}) {
        each->scales = reordered(each->scales, *each, layout);
      }
    }
    return op;
  }

  void expect_scores(const BlockScores& op) const {
    device().run(op);
    const std::vector<float> magnitude = file_->floats("magnitude");
    expect_near(op.y, "scores", [&](size_t i, double want) {
      return std::min(0.1 + 0.01 * std::abs(want), 2e-5 * magnitude[i]);
    });
  }

  /// The keys and values of a pipeline: as stored, or decoded to a float type.
  KvPages cache(DType type) {
    KvPages cache = {.kv_heads = static_cast<int>(extent("k", 1)),
                     .page_tokens = static_cast<int>(extent("k", 2))};
    const auto take = [&](const std::string& name, Tensor& rows, Tensor& scales, float& factor) {
      const float tensor_scale = file_->json(name + "_tensor_scale");
      if (type == U8) {
        cache.coding = KvCoding::Nvfp4;
        rows = in(name, 3);
        scales = in(name + "_scale", 3);
        factor = tensor_scale;
        return;
      }
      const StoredTensor& codes = file_->tensors().at(name);
      const auto steps = file_->bytes(name + "_scale");
      const int64_t size = 2 * row_length(codes.shape);
      rows = stage_->in(Array::of(type, row_count(codes.shape), size, [&](int64_t row, int64_t d) {
        const int64_t i = row * size + d;
        return fp4_level(file_->bytes(name).data(), i) * 0.5 * e4m3_value(steps[i / 16]) *
               tensor_scale;
      }));
    };
    take("k", cache.keys, cache.key_scales, cache.key_tensor_scale);
    take("v", cache.values, cache.value_scales, cache.value_tensor_scale);
    return cache;
  }

  const VectorFile* file_ = nullptr;
  std::optional<Stage> stage_;
};

INSTANTIATE_TEST_SUITE_P(, indexer_vectors, testing::ValuesIn(list_devices()), device_name);

TEST_P(indexer_vectors, Scores) {
  for_each_file({"scores"}, [&] {
    const BlockScores plain = scoring("", ScaleLayout::Public);
    const BlockScores tiled = scoring("", ScaleLayout::Preordered);
    const auto list = [&](const char* name) { return file_->elements<int32_t>(name); };
    check_batch({list("cu_seqlens_q"), list("cu_seqlens_k"), list("cu_page_offsets"),
                 list("kv_indices"), extent("q", 0), extent("k", 0), number("max_seqlen_q"),
                 number("max_seqlen_k")});
    expect_equal(tiled.q.scales, "q_scale_mma");
    expect_equal(tiled.index.keys.scales, "k_scale_mma");
    expect_equal(reordered(tiled.q.scales, plain.q, ScaleLayout::Public), "q_scale");
    expect_equal(reordered(tiled.index.keys.scales, plain.index.keys, ScaleLayout::Public),
                 "k_scale");
    expect_scores(plain);
    expect_scores(tiled);
    EXPECT_EQ(stage_->read(plain.y).values, stage_->read(tiled.y).values);
  });
}

TEST_P(indexer_vectors, TopBlocks) {
  for_each_file({"topk"}, [&] {
    const int heads = static_cast<int>(extent("scores", 0));
    const int64_t queries = extent("scores", 2);
    for (int j = 0; j < number("runs"); ++j) {
      const std::string name = fmt::format("run.{}", j);
      const nlohmann::json run = file_->json(name);
      const nlohmann::json& valid = run.at("valid");
      const TopBlocks op = {
          in("scores", 2),
          heads,
          valid.is_number() ? stage_->in(Array::indices(std::vector(queries, valid.get<int32_t>())))
                            : in("num_valid"),
          run.at("force_begin"),
          run.at("force_end"),
          stage_->out({I32, queries, heads * run.at("topk").get<int64_t>(),
                       std::vector(queries * heads * run.at("topk").get<int64_t>(), -7.0)})};
      device().run(op);
      expect_equal(op.y, name + ".blocks");
    }
  });
}

TEST_P(indexer_vectors, Quantisers) {
  for_each_file({"quantise"}, [&] {
    const int64_t rows = extent("x", 0);
    for (const std::string name : {"mxfp4", "nvfp4_unit", "nvfp4_auto"}) {
      const Fp4Format format = parse_fp4_format(name.substr(0, 5));
      const IndexQuantize op = {
          in("x", 1),
          {out(U8, rows, kIndexBytes), out(U8, rows, scales_per_vector(format))},
          {format},
          format == Fp4Format::Nvfp4 ? file_->floats(name + ".tensor_scale").at(0) : 1};
      device().run(op);
      expect_equal(op.y.codes, name + ".data");
      expect_equal(op.y.scales, name + ".scale");
    }
    EXPECT_EQ(nvfp4_tensor_scale(file_->floats("x")), file_->floats("nvfp4_auto.tensor_scale")[0]);
  });
}

TEST_P(indexer_vectors, Pipeline) {
  for_each_file({"pipeline"}, [&] {
    const int64_t queries = extent("q", 0);
    const int64_t heads = extent("q", 1);
    BlockScores scores = scoring("index_", ScaleLayout::Public);
    scores.valid = out(I32, 1, queries);
    expect_scores(scores);
    expect_equal(scores.valid, "num_valid");

    const auto index_heads = static_cast<int>(scores.q.heads());
    const TopBlocks top = {scores.y,
                           index_heads,
                           scores.valid,
                           number("force_begin"),
                           number("force_end"),
                           out(I32, queries, index_heads * number("topk"))};
    device().run(top);
    expect_equal(top.y, "run.0.blocks");

    for (const DType type : {U8, F16, BF16}) {
      const KvPages pages = cache(type);
      for (int j = 0; j < number("runs"); ++j) {
        const std::string run = fmt::format("run.{}", j);
        SCOPED_TRACE(fmt::format("{} on a cache of {}", run, name_of(type)));
        const Attention op = {.q = in("q", 1),
                              .cache = pages,
                              .query_starts = scores.query_starts,
                              .y = out(F32, queries, heads * pages.head_size()),
                              .lse = out(F32, queries, heads),
                              .scale = file_->json(run).at("sm_scale"),
                              .causal = scores.causal,
                              .selected = j == 0 ? top.y : in(run + ".blocks", 1),
                              .list_per_head = extent(run + ".blocks", 1) == heads,
                              .ragged = scores.ragged,
                              .query_offsets = scores.query_offsets};
        // On CUDA this is one graph, whose capture fails if a step waits for the host.
        device().record({scores, top, op}).run();
        const double bound = Precision::of(device()).half_operands ? 2e-2 : 1e-4;
        const auto allowed = [=](size_t, double want) { return bound * (1 + std::abs(want)); };
        expect_near(op.y, run + ".out", allowed);
        expect_near(op.lse, run + ".lse", allowed);
      }
    }
  });
}

}  // namespace
}  // namespace packdot
