// The attention block of a model of your own: packed weights, and a compressed KV cache.
#include <packdot/error.h>
#include <packdot/kv_cache.h>

#include <array>
#include <iostream>

using namespace packdot;

constexpr int kWidth = 256;
constexpr int kTokens = 512;

int main(int argc, char** argv) try {
  const Device device = Device::open(argc > 1 ? argv[1] : "auto");
  const Matrix projection = device.load(random_matrix(Format::Q4_K, 3 * kWidth, kWidth, 1));
  KvCache cache(device, {.heads = 4, .kv_heads = 4, .head_size = kWidth / 4}, kv_preset("compact"));

  const Buffer x = device.allocate(DType::F32, kTokens, kWidth);
  const Buffer qkv = device.allocate(DType::F32, kTokens, 3 * kWidth);
  const Buffer y = device.allocate(DType::F32, kTokens, kWidth);
  const auto part = [&](int index) { return qkv.tensor().slice_cols(index * kWidth, kWidth); };
  std::vector<float> host(kTokens * kWidth, 1.0F);
  device.upload(x, std::as_bytes(std::span(host)));

  for (int pass = 0; pass < 4; ++pass) {
    device.run(Linear{.x = x, .weights = projection, .y = qkv});
    cache.advance(std::array{kTokens});
    cache.attend({.layer = 0, .q = part(0), .k = part(1), .v = part(2), .y = y});
  }
  device.download(y, std::as_writable_bytes(std::span(host)));
  std::cout << cache.length(0) << " tokens in " << cache.bytes_in_use() << " bytes on "
            << device.info().name << "; the last output is " << host.back() << '\n';
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
