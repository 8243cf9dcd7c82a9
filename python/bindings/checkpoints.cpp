#include "core/interrupt.h"
#include "io/flux/parts.h"
#include "io/recipe.h"
#include "models/decoder_weights.h"
#include "packdot/hub.h"
#include "packdot/quantize.h"
#include "threads.h"

namespace packdot::python {
namespace {

namespace fs = std::filesystem;

void poll(std::string_view /*file*/, uint64_t /*done*/, uint64_t /*total*/) { poll_interrupt(); }

/// A file's strings need not be UTF-8.
nb::object to_python(const std::string& text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

template <class T>
nb::object to_python(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return nb::cast(value);
  } else {
    nb::list all;
    for (const typename T::value_type& each : value) all.append(to_python(each));
    return all;
  }
}

nb::dict metadata_of(const Checkpoint& checkpoint) {
  nb::dict all;
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    all[to_python(key)] = std::visit([](const auto& each) { return to_python(each); }, value);
  }
  return all;
}

nb::list tensors_of(const Checkpoint& checkpoint) {
  nb::list all;
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    all.append(nb::make_tuple(to_python(tensor.name), tensor.shape, tensor.type, tensor.nbytes));
  }
  return all;
}

/// For building the same decoder elsewhere. It checks every tensor's name and shape.
nb::dict decoder_of(const Checkpoint& checkpoint) {
  const DecoderSettings s(checkpoint);
  check_decoder_weights(checkpoint, s);
  const RopeTable rope = decoder_rope(checkpoint, s);
  nb::dict all;
  all["architecture"] = s.architecture;
  all["layers"] = s.layers;
  all["width"] = s.width;
  all["ffn_width"] = s.ffn_width;
  all["heads"] = s.heads;
  all["kv_heads"] = s.kv_heads;
  all["head_size"] = s.head_size;
  all["vocabulary"] = s.vocabulary;
  all["context"] = s.trained_context;
  all["norm_eps"] = s.norm_eps;
  all["rope_base"] = s.rope.base;
  all["rope_frequencies"] = rope.frequencies;
  all["rope_magnitude"] = rope.magnitude;
  all["rope_adjacent"] = s.pairing == RopePairing::Adjacent;
  return all;
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  nb::enum_<ImagePart>(module, "ImagePart")
      .value("TRANSFORMER", ImagePart::Transformer)
      .value("TEXT_ENCODER", ImagePart::TextEncoder)
      .value("VAE", ImagePart::Vae);

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_static(
          "open",
          [](const fs::path& name) { return Checkpoint::open(locate_model(name.string(), poll)); },
          WithoutGil())
      .def_static(
          "open_metadata",
          [](const fs::path& name) {
            return Checkpoint{Checkpoint::open_metadata(locate_metadata(name.string(), poll))};
          },
          WithoutGil())
      .def_static(
          "open_image_part",
          [](const fs::path& name, ImagePart part) {
            return open_image_part(locate_image_part(name.string(), part, poll), part);
          },
          WithoutGil())
      .def("metadata", metadata_of)
      .def("tensors", tensors_of)
      .def("decoder", decoder_of)
      .def(
          "read",
          [](const Checkpoint& self, size_t index) { return self.tensors.at(index).read(); },
          WithoutGil())
      .def(
          "quantize",
          [](const Checkpoint& self, std::string_view type, int group, int threads) {
            return quantize(self, type, {group, threads});
          },
          WithoutGil())
      .def(
          "save", [](const Checkpoint& self, const fs::path& path) { self.save(path, poll); },
          WithoutGil());

  module.def(
      "is_pipeline",
      [](const fs::path& name) {
        return flux::is_pipeline(locate_image_part(name.string(), ImagePart::Transformer, poll));
      },
      WithoutGil());
  module.def("check_recipe", [](std::string_view type) { static_cast<void>(Recipe(type)); });
}

}  // namespace packdot::python
