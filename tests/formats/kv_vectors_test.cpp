// Checks pages, their encoders and the policy against DotCache's.
#include "formats/kv_pages.h"
#include "formats/kv_vector_file.h"
#include "formats/quantizers.h"
#include "formats/weights.h"

namespace packdot {
namespace {

void for_each_page(auto check_page) {
  for (const KvVectorFile& file : KvVectorFile::all({"attention", "shortlist"})) {
    for (const PageKind kind : {PageKind::Key, PageKind::Value}) {
      for (const std::string& name : file.page_names(kind)) {
        SCOPED_TRACE(file.name() + ": " + name);
        check_page(file, name);
      }
    }
  }
}

PageFormat requested_format(const nlohmann::json& request, const PageFormat& resulting) {
  std::string name = request.at("mode");
  if (request.contains("family")) name += ":" + request["family"].get<std::string>();
  PageFormat format = parse_page_format(name);
  format.group = resulting.group;
  format.order = resulting.order;
  format.bits = request.value("bits", format.bits);
  format.rank = request.value("rank", format.rank);
  format.segments = request.value("segments", format.segments);
  format.symmetric = request.value("scheme", "") == "symmetric";
  format.escape = escape_type_of(request.value("escape_dtype", "float16"));
  return format;
}

PageEncodeOptions requested_options(const nlohmann::json& request, const KvPage& stored) {
  const PageEncodeOptions usual;
  return {.statistics = stored.arrays().contains("stat_min"),
          .refine_steps = request.value("refine_steps", usual.refine_steps),
          .tanh = request.value("preconditioner", "") == "tanh",
          .tanh_strength = request.value("strength", usual.tanh_strength),
          .fallback = request.value("fallback", usual.fallback),
          .error_limit = request.value("error_limit", usual.error_limit),
          .token_error_limit = request.value("p95_limit", usual.token_error_limit),
          .center = request.value("center", usual.center),
          .adaptive_segments = request.value("adaptive", usual.adaptive_segments),
          .min_improvement = request.value("min_improvement", usual.min_improvement),
          .basis = stored.shared_basis(),
          .unit_gain = request.value("gain", "") == "one"};
}

void compare_pages(const KvPage& ours, const KvPage& stored, std::span<const float> input) {
  ASSERT_EQ(name_of(ours.header().shape.format), name_of(stored.header().shape.format));
  const PageMode mode = stored.header().shape.format.mode;
  const PageArrays arrays = ours.arrays();
  const bool learned = arrays.contains("basis") && !stored.shared_basis();
  if (mode == PageMode::Lut) {
    const double error = rms_error(stored.decode(), input);
    EXPECT_NEAR(rms_error(ours.decode(), input), error, 0.05 * error);
  } else if (learned) {
    EXPECT_TRUE(all_near(ours.decode(), stored.decode(), 3e-3 * largest_magnitude(input)));
  }
  ASSERT_EQ(arrays.size(), stored.arrays().size());
  for (const auto& [name, expected] : stored.arrays()) {
    const PageArray& actual = arrays.at(name);
    ASSERT_EQ(actual.shape, expected.shape) << name;
    if ((mode == PageMode::Lut || learned) && !name.starts_with("stat_")) continue;
    if (name == "stat_mean" || name == "stat_sketch" || name == "mean" || name == "coeffs" ||
        (name == "scales" && mode == PageMode::Turbo3)) {
      EXPECT_TRUE(all_near(floats_of(actual.bytes, DType::F16),
                           floats_of(expected.bytes, DType::F16), 1e-5, 1e-3))
          << name;
    } else {
      EXPECT_TRUE(same_bytes(actual.bytes, expected.bytes)) << name;
    }
  }
}

/// BᵀB for each group, which does not depend on the signs of the rows.
std::vector<float> projectors(const SharedBasis& basis) {
  const auto [shape, bytes] = basis.array();
  const std::vector<float> rows = floats_of(bytes, DType::F16);
  const int64_t size = shape[2];
  std::vector<float> products(shape[0] * size * size);
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    for (int64_t i = 0; i < size * size; ++i) {
      products[row / shape[1] * size * size + i] +=
          rows[row * size + i / size] * rows[row * size + i % size];
    }
  }
  return products;
}

TEST(kv_vectors, Decode) {
  for_each_page([](const KvVectorFile& file, const std::string& name) {
    const KvPage page = file.page(name);
    if (!file.tensors().contains(name + ".dense")) return;
    EXPECT_TRUE(all_near(page.decode(), file.floats(name + ".dense"), 1e-5, 1e-5));
  });
}

TEST(kv_vectors, Encode) {
  for_each_page([](const KvVectorFile& file, const std::string& name) {
    const nlohmann::json request = file.json(name + ".request");
    if (request.value("decode_only", false)) return;
    const KvPage stored = file.page(name);
    PageHeader header = file.header(name);
    header.shape.format = requested_format(request, header.shape.format);
    const std::vector<float> input = file.input(name, header.token_start, stored.tokens());
    compare_pages(KvPage::encode(header, input, requested_options(request, stored)), stored, input);
  });
}

TEST(kv_vectors, FitASharedBasis) {
  for_each_page([](const KvVectorFile& file, const std::string& name) {
    const KvPage stored = file.page(name);
    if (!stored.shared_basis()) return;
    PageShape shape = stored.header().shape;
    shape.format = requested_format(file.json(name + ".request"), shape.format);
    shape.tokens = file.header(name.substr(0, name.rfind('.')) + ".0").shape.tokens;
    const SharedBasis ours = SharedBasis::fit(shape, file.input(name, 0, file.shape("k_in")[1]));
    EXPECT_TRUE(all_near(projectors(ours), projectors(stored.shared_basis()), 3e-3));
  });
}

TEST(kv_vectors, PackAndUnpack) {
  for (const KvVectorFile& file : KvVectorFile::all({"packing"})) {
    for (const auto& [name, tensor] : file.tensors()) {
      if (!name.ends_with(".codes")) continue;
      SCOPED_TRACE(file.name() + ": " + name);
      const int bits = std::stoi(name.substr(1));
      const auto group = static_cast<int>(tensor.shape.back());
      const auto codes = file.elements<uint8_t>(name);
      const auto words = file.elements<uint32_t>(name.substr(0, name.rfind('.')) + ".words");
      EXPECT_EQ(pack_codes(codes, bits, group), words);
      EXPECT_EQ(unpack_codes(words, bits, group), codes);
    }
  }
}

TEST(kv_vectors, ChooseModes) {
  const std::map<std::string, SensitivityTier> tiers = {
      {"strict", SensitivityTier::Strict},
      {"balanced", SensitivityTier::Balanced},
      {"aggressive", SensitivityTier::Aggressive}};
  for (const KvVectorFile& file : KvVectorFile::all({"policy"})) {
    const std::vector<int64_t>& shape = file.shape("pages");
    const std::vector<float> pages = file.floats("pages");
    const std::vector<float> measures = file.floats("measures");
    PageHeader header = header_of("f16", static_cast<int>(shape[1]), static_cast<int>(shape[2]));
    for (int64_t i = 0; i < shape[0]; ++i) {
      SCOPED_TRACE(fmt::format("{}: page {}", file.name(), i));
      const auto page = row_of(pages, shape[0], i);
      const auto [peak, outliers, range] = measure_page(page, header.shape.head_size);
      EXPECT_TRUE(
          all_near(std::array{peak, outliers, range}, row_of(measures, shape[0], i), 1e-5, 1e-5));
      for (const auto& [key, text] : file.metadata()) {
        if (!key.starts_with("K.") && !key.starts_with("V.")) continue;
        header.kind = key[0] == 'K' ? PageKind::Key : PageKind::Value;
        const PageRule rule = {tiers.at(key.substr(2))};
        EXPECT_EQ(name_of(PagePolicy{rule, rule}.choose(header, page, 128).shape.format),
                  name_of(parse_page_format(file.json(key).at(i).get<std::string>())))
            << key;
      }
    }
  }
}

}  // namespace
}  // namespace packdot
