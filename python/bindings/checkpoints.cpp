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

/// Its keywords become attributes.
template <class... Fields>
nb::object record(Fields&&... fields) {
  return nb::module_::import_("types").attr("SimpleNamespace")(std::forward<Fields>(fields)...);
}

nb::object record_of(const AttentionSpec& own) {
  const IndexSpec& index = own.index;
  const LatentSpec latent = own.latent.value_or(LatentSpec());
  return record(
      "kind"_a = "attention", "heads"_a = own.heads, "kv_heads"_a = own.kv_heads,
      "head_size"_a = own.head_size, "window"_a = own.window, "scale"_a = own.scale,
      "rope"_a = own.rope, "q_rows"_a = own.q_rows(), "values_from_keys"_a = own.values_from_keys,
      "cache_of"_a = own.cache_of,
      "index"_a = record("heads"_a = index.heads, "head_size"_a = index.head_size,
                         "chosen"_a = index.chosen, "block_tokens"_a = index.block_tokens(),
                         "local"_a = index.local),
      "latent"_a = record("query_rank"_a = latent.query_rank, "rank"_a = latent.rank,
                          "plain_size"_a = latent.plain_size, "value_size"_a = latent.value_size));
}

nb::object record_of(const DeltaNetSpec& own) {
  return record("kind"_a = "delta_net", "heads"_a = own.heads, "key_heads"_a = own.key_heads,
                "head_size"_a = own.head_size, "tiled"_a = own.order == HeadOrder::Tiled,
                "sigmoid_gate"_a = own.sigmoid_gate);
}

nb::object record_of(const MlpSpec& own) { return record("kind"_a = "mlp", "width"_a = own.width); }

nb::object record_of(const ExpertsSpec& own) {
  return record("kind"_a = "experts", "count"_a = own.count, "chosen"_a = own.chosen,
                "width"_a = own.width, "normalize"_a = own.normalize,
                "shared_width"_a = own.shared_width, "scale"_a = own.scale,
                "mlp_width"_a = own.mlp_width);
}

nb::object record_of(const LayerSpec& layer) {
  const auto either = [](const auto& half) { return record_of(half); };
  return record("mixer"_a = std::visit(either, layer.mixer),
                "feed_forward"_a = std::visit(either, layer.feed_forward));
}

nb::object record_of(const RopeSpec& rope) {
  const RopeSettings& own = rope.settings;
  const RopeTable table = rope_table(own);
  return record("base"_a = own.base, "yarn"_a = own.scaling == RopeScaling::Yarn,
                "factor"_a = own.factor, "original_context"_a = own.original_context,
                "truncate"_a = own.truncate, "adjacent"_a = rope.pairing == RopePairing::Adjacent,
                "frequencies"_a = table.frequencies, "magnitude"_a = table.magnitude);
}

nb::object record_of(const NgramSpec& own) {
  return record("layer"_a = own.layer, "longest"_a = own.longest, "heads_each"_a = own.heads_each,
                "width"_a = own.width(), "taps"_a = own.taps, "end_token"_a = own.end_token,
                "rows"_a = own.rows, "multipliers"_a = own.multipliers, "offsets"_a = own.offsets,
                "sizes"_a = own.sizes);
}

nb::object record_of(const TensorSpec& tensor) {
  return record("name"_a = tensor.name, "hf_name"_a = tensor.hf_name, "layer"_a = tensor.layer,
                "shape"_a = tensor.shape, "interleaved_head"_a = tensor.interleaved_head);
}

/// For building the same model elsewhere. It checks every tensor's name and shape.
nb::object describe_model(const Checkpoint& checkpoint) {
  const ModelSpec s = model_spec(checkpoint);
  const auto records = [](const auto& all) {
    nb::list list;
    for (const auto& each : all) list.append(record_of(each));
    return list;
  };
  return record("architecture"_a = s.architecture, "width"_a = s.width,
                "vocabulary"_a = s.vocabulary, "context"_a = s.trained_context,
                "norm_eps"_a = s.norm_eps, "layers"_a = records(s.layer_specs),
                "ropes"_a = records(s.ropes), "tensors"_a = records(tensor_table(s)),
                "embedding_scale"_a = s.embedding_scale, "residual_scale"_a = s.residual_scale,
                "logit_scale"_a = s.logit_scale, "logit_cap"_a = s.logit_cap, "tied"_a = s.tied,
                "unplaced_window"_a = s.unplaced_window, "rotated"_a = s.rotation.size > 0,
                "layer_input_width"_a = s.layer_input_width, "streams"_a = s.streams.count,
                "stream_rank"_a = s.streams.rank, "ngrams"_a = record_of(s.ngrams));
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
      .def("spec", describe_model)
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
