// Weights that stay in the CPU's layout, and are fetched for each op.
#include "backends/cuda/cuda_test.h"
#include "backends/cuda/patch_map.h"
#include "runtime/transfer.h"

namespace packdot::cuda {
namespace {

std::vector<Device> cpu_targets() {
  std::vector<Device> targets;
  for (const DeviceInfo& info : list_devices()) {
    if (info.available && info.name.starts_with("cpu:") && info.name != "cpu:portable")
      targets.push_back(Device::open(info.name));
  }
  return targets;
}

/// The device changes the values of the others, and a row must be whole patches.
bool is_traced(const Layout& layout) {
  const Scheme& scheme = scheme_of(layout.scheme);
  return layout.scheme != SchemeId::F32 && scheme.scale != ScaleKind::UE4M3 && layout.group <= 1024;
}

TEST(PatchMap, IsFoundWhereBitsOnlyMove) {
  for (const Device& cpu : cpu_targets()) {
    for (const WeightKind& kind : weight_kinds()) {
      const Matrix matrix = cpu.load(kind.random(1, 1024));
      const Layout layout = matrix.data().segments.front().layout;
      EXPECT_EQ(trace_patch(*matrix.data().backend, layout).has_value(), is_traced(layout))
          << scheme_of(layout.scheme).name << " on " << cpu.info().name;
    }
  }
}

class Fetching : public OnCuda {
 protected:
  Buffer room() const { return device().allocate(DType::U8, 1, 4 << 20); }

  std::vector<double> product(const Matrix& weights, const Array& x) const {
    Stage stage(device());
    const Tensor y = stage.out(Array::poison(DType::F32, x.rows, weights.rows()));
    device().run(Linear{stage.in(x), weights, y});
    return stage.read(y).values;
  }
};

TEST_F(Fetching, GivesTheBitsOfResidentWeights) {
  const Buffer shared = room();
  for (const Device& cpu : cpu_targets()) {
    for (const WeightKind& kind : weight_kinds()) {
      const std::array parts = {kind.random(96, 1792), random_matrix(Format::Q6_K, 32, 1792, 1)};
      const Matrix streamed = device().stream(cpu.load(parts), shared);
      const Layout layout = layout_of(parts[0]);
      ASSERT_EQ(static_cast<bool>(streamed), is_traced(layout) && 1792 % layout.group == 0);
      if (!streamed) continue;
      const Array x = activations(DType::F32, 20, 1792);
      EXPECT_EQ(product(streamed, x), product(device().load(parts), x))
          << scheme_of(layout.scheme).name << " from " << cpu.info().name;
    }
  }
}

TEST_F(Fetching, TakesJustTheChosenExperts) {
  constexpr int kExperts = 6;
  constexpr int kTokens = 300;
  const Device cpu = Device::open("cpu");
  const std::array gate_up = {random_matrix(Format::Q4_K, int64_t{kExperts} * 512, 256, 1)};
  const std::array down = {random_matrix(Format::Q6_K, int64_t{kExperts} * 256, 256, 2)};
  // Only the last token chooses the fifth, and none the second.
  std::vector<int32_t> chosen(kTokens);
  for (int i = 0; i < kTokens; ++i) chosen[i] = std::array{0, 2, 3, 5}[i % 4];
  chosen.back() = 4;
  const Array x = activations(DType::F32, kTokens, 256);
  const auto mixed = [&](const Matrix& first, const Matrix& second) {
    Stage stage(device());
    const Buffer experts = to_device(device(), chosen, kTokens);
    const Buffer shares = to_device(device(), std::vector(kTokens, 1.0F), kTokens);
    const Tensor y = stage.out(Array::poison(DType::F32, kTokens, 256));
    device().run(Experts{.x = stage.in(x),
                         .gate_up = first,
                         .down = second,
                         .experts = experts,
                         .shares = shares,
                         .y = y});
    return stage.read(y).values;
  };
  const std::array rooms = {room(), room()};
  const LoadOptions stacked = {.experts = kExperts};
  const Matrix first = device().stream(cpu.load(gate_up, stacked), rooms[0]);
  ASSERT_TRUE(first);
  constexpr std::byte kUntouched{0xA5};
  std::vector bytes(rooms[0].tensor().cols, kUntouched);
  device().upload(rooms[0], bytes);
  EXPECT_EQ(mixed(first, device().stream(cpu.load(down, stacked), rooms[1])),
            mixed(device().load(gate_up, stacked), device().load(down, stacked)));
  device().download(rooms[0], bytes);
  const size_t each = first.nbytes() / kExperts;
  EXPECT_EQ(std::ranges::count(std::span(bytes).subspan(each, each), kUntouched), each);
}

TEST_F(Fetching, IsRefusedForRaggedShapesAndTooLittleRoom) {
  const Device cpu = Device::open("cpu");
  const Buffer shared = room();
  EXPECT_FALSE(device().stream(cpu.load(random_matrix(Format::Q4_K, 40, 256, 1)), shared));
  EXPECT_FALSE(device().stream(cpu.load(random_matrix(Format::Q8_0, 32, 96, 1)), shared));
  const Matrix fit = cpu.load(random_matrix(Format::Q4_K, 32, 256, 1));
  EXPECT_FALSE(device().stream(fit, shared.tensor().slice_cols(0, 1000)));
  EXPECT_TRUE(device().stream(fit, shared));
}

}  // namespace
}  // namespace packdot::cuda
