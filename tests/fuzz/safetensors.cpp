// A safetensors file, also as a part of an image model, whose tensors are renamed and rearranged.
#include "io/safetensors.h"

#include <algorithm>
#include <vector>

#include "core/floats.h"
#include "fuzz/support.h"
#include "models/flux/shapes.h"
#include "models/flux/vae_shapes.h"
#include "packdot/image_parts.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  const uint64_t header = size > 8 ? load_unaligned<uint64_t>(data) : 0;
  if (header == 0 || header > size - 8 || size > most || seed % 8 == 0) {
    return LLVMFuzzerMutate(data, size, most);
  }
  const std::vector<uint8_t> rest(data + 8 + header, data + size);
  const uint64_t changed = mutate_json(data + 8, header, most - 8 - rest.size(), seed);
  store_unaligned(data, changed);
  return std::ranges::copy(rest, data + 8 + changed).out - data;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::filesystem::path path = put("model.safetensors", text_of(data, size));
  attempt([&] {
    Checkpoint stored;
    for (const StoredTensor& tensor : read_safetensors(path))
      stored.tensors.push_back(tensor.lazy());
    read_all(stored);
    attempt([&] {
      const Checkpoint transformer = open_image_part(path, ImagePart::Transformer);
      read_all(transformer);
      flux::transformer_config(transformer);
    });
    attempt([&] { read_all(open_image_part(path, ImagePart::TextEncoder)); });
    const Checkpoint vae = open_image_part(path, ImagePart::Vae);
    attempt([&] { flux::vae_config(vae, flux::VaeHalf::Encoder); });
    flux::vae_config(vae);
  });
  return 0;
}
