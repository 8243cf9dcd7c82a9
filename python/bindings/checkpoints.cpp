#include <fmt/format.h>

#include <algorithm>

#include "downloads.h"
#include "packdot/calibrate.h"
#include "packdot/files.h"
#include "packdot/hub.h"
#include "packdot/interrupt.h"
#include "packdot/kv_policy.h"
#include "packdot/model_spec.h"
#include "packdot/open_model.h"
#include "packdot/quantize.h"
#include "support.h"
#include "threads.h"

namespace packdot::python {
namespace {

namespace fs = std::filesystem;
using OptionalPath = std::optional<fs::path>;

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
  const ModelSpec s = model_spec(checkpoint);
  const auto is_fused = [](const LayerSpec& layer) {
    return std::get<AttentionSpec>(layer.mixer).fused;
  };
  check(s.experts == 0 && s.recurrent_layers == 0 && s.rotation.size == 0 && !s.post_norms &&
            s.activation == Activation::Silu &&
            !std::get<AttentionSpec>(s.layer_specs.front().mixer).latent &&
            !std::get<AttentionSpec>(s.layer_specs.front().mixer).gated &&
            (s.sliding_window == 0 || s.sliding_window >= s.trained_context) &&
            std::ranges::none_of(s.layer_specs, is_fused),
        "load_model takes no experts and no sliding window, DeltaNet, sandwich norms, rotated "
        "weights or fused q, "
        "k and v: use packdot.LanguageModel");
  const auto& attention = std::get<AttentionSpec>(s.layer_specs.front().mixer);
  const RopeSettings& settings = s.ropes[attention.rope].settings;
  const RopeTable rope = rope_table(settings);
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
  all["attention_scale"] = attention.scale;
  all["rope_base"] = settings.base;
  all["rope_frequencies"] = rope.frequencies;
  all["rope_magnitude"] = rope.magnitude;
  nb::list tensors;
  for (const TensorSpec& tensor : tensor_table(s)) {
    tensors.append(
        nb::make_tuple(tensor.name, tensor.hf_name, tensor.shape, tensor.interleaved_head));
  }
  all["tensors"] = tensors;
  return all;
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  nb::enum_<ModelUse>(module, "ModelUse")
      .value("TENSORS", ModelUse::Tensors)
      .value("LOGITS", ModelUse::Logits);
  nb::class_<QuantizeOptions>(module, "QuantizeOptions")
      .def(
          "__init__",
          [](QuantizeOptions* self, int group, int threads, bool pure, bool force,
             std::vector<std::string> tensor_types, const OptionalPath& imatrix) {
            new (self) QuantizeOptions{
                group, threads, pure, force, std::move(tensor_types), imatrix.value_or("")};
          },
          "group"_a, "threads"_a, "pure"_a, "force"_a, "tensor_types"_a, "imatrix"_a.none());

  nb::class_<DraftOptions>(module, "DraftOptions")
      .def_static(
          "open",
          [](const fs::path& name, int tokens) {
            DraftOptions options = open_draft(name.string(), {.progress = downloads()});
            options.tokens = tokens;
            return options;
          },
          WithoutGil())
      .def_static("of", [](const Checkpoint& model, int tokens) {
        return DraftOptions{.model = std::make_shared<Checkpoint>(model), .tokens = tokens};
      });

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_static(
          "open",
          [](const fs::path& name, ModelUse use, const std::string& type,
             const QuantizeOptions& quantize, const OptionalPath& tokenizer) {
            return open_model(name.string(),
                              {use, type, quantize, tokenizer.value_or(""), downloads()});
          },
          "name"_a, "use"_a, "type"_a, "quantize"_a, "tokenizer"_a.none(), WithoutGil())
      .def_static(
          "open_metadata",
          [](const fs::path& name, const OptionalPath& tokenizer) {
            const fs::path other =
                tokenizer ? locate_metadata(tokenizer->string(), downloads()) : "";
            return Checkpoint{
                Checkpoint::open_metadata(locate_metadata(name.string(), downloads()), other)};
          },
          "name"_a, "tokenizer"_a.none(), WithoutGil())
      .def("without_tensors",
           [](const Checkpoint& self) {
             return Checkpoint{.metadata = self.metadata, .inputs = self.inputs};
           })
      .def("metadata", metadata_of)
      .def("tensors", tensors_of)
      .def("decoder", decoder_of)
      .def(
          "read",
          [](const Checkpoint& self, size_t index) { return self.tensors.at(index).read(); },
          WithoutGil())
      .def("quantize", quantize_model, WithoutGil())
      .def(
          "write_calibrated",
          [](const Checkpoint& self, const fs::path& path, const std::string& type, uint64_t size,
             const QuantizeOptions& quantize, const std::optional<std::string>& text,
             int64_t tokens, const std::string& device) {
            write_calibrated(self, path, {type, size, quantize, text, tokens, device, poll, poll});
          },
          "path"_a, "type"_a, "size"_a, "quantize"_a, "text"_a.none(), "tokens"_a, "device"_a,
          WithoutGil())
      .def(
          "write_kv_policy",
          [](const Checkpoint& self, const fs::path& path, std::string_view text, float bits,
             bool by_head, int window, int sink, int64_t tokens, const std::string& device,
             int threads) {
            check_outputs({path});
            write_kv_policy(path, search_kv_policy(self, text,
                                                   {bits, by_head, window, sink, tokens, device,
                                                    threads, poll}));
          },
          WithoutGil())
      .def(
          "save", [](const Checkpoint& self, const fs::path& path) { self.save(path, poll); },
          WithoutGil());
  module.def("parse_size", parse_size);
  module.def("check_recipe", [](std::string_view type) { main_format(type); });
}

}  // namespace packdot::python
