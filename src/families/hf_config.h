#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/json_fields.h"
#include "packdot/model_spec.h"

namespace packdot {

/// What transformers assumes where a family's config.json is silent. 0: it follows from the others.
struct HfDefaults {
  int64_t context;
  int64_t head_size = 0;
  double rotated = 0;     ///< partial_rotary_factor; with 0, the family turns whole heads
  bool own_rope = false;  ///< the family reads its RoPE itself
};

/// Turns a config.json into GGUF's keys. A family calls for the parts that it has, and reads any
/// fields of its own from `fields`.
class HfConfig {
 public:
  /// Refuses, by name, every setting that packdot would get wrong.
  explicit HfConfig(nlohmann::json json);

  /// The sizes, the norm and RoPE. It comes first.
  void read_decoder(const HfDefaults& defaults);
  void read_experts();
  /// For SpecReader::add_sigmoid_experts. `dense` layers come first, unless mlp_layer_types says.
  void read_sigmoid_experts(int64_t dense, double usual_scale);
  /// GGUF has no key that would name the layers without experts.
  void refuse_dense_layers() const;
  /// The pairs of each axis of a picture, which llama.cpp wants even for text.
  void write_rope_sections();
  /// The layers from `first` on have the window, unless `layer_types` lists others. `fallback` is
  /// its size if none is stated.
  void read_window(int64_t first, int64_t fallback);
  /// Likewise, where all but every `period`-th layer have it.
  std::vector<bool> read_periodic_window(int64_t period);
  /// For a family whose use_sliding_window and max_window_layers say which layers have one.
  void read_switched_window(int64_t first_by_default);
  /// For a family that has no window. One that spans the trained context changes nothing.
  void refuse_window();
  /// Refuses other constants than those of Activation::Clamped.
  void read_clamped_activation() const;
  /// With attention_bias and mlp_bias.
  void read_attention_biases();
  void read_mlp_biases();

  /// These three take a key without its architecture.
  void set_count(const char* key, int64_t value) { set(key, static_cast<uint32_t>(value)); }
  void set_real(const char* key, double value) { set(key, static_cast<float>(value)); }
  void set(const char* key, Metadata::Value value) {
    metadata.set(architecture_ + "." + key, std::move(value));
  }

  std::unique_ptr<const nlohmann::json> source;
  Fields fields;                                 ///< of the source
  const nlohmann::json* quantization = nullptr;  ///< in the source; not yet checked
  Metadata metadata;
  std::string source_name;        ///< `_name_or_path`
  std::vector<float> rope_freqs;  ///< that tensor, if the model needs it
  int64_t vocabulary = 0;
  bool tied = false;
  bool centred_norms = false;        ///< as in in_gguf_form
  std::vector<std::string> skipped;  ///< tensors that start with these do not take part in a pass
  std::set<TensorRole> biased;
  /// Whole names within a layer, under which folders may have a tensor in place of the table's.
  std::multimap<TensorRole, std::string> aliases;
  /// Parts of the published names, and what transformers' model has in their place.
  std::vector<std::pair<std::string, std::string>> renames;
  /// The experts' gates and ups alternate, and their matrices of floats are transposed.
  bool interleaved_experts = false;
  /// Tensors of integers that GGUF has as keys: by their names, the keys without the architecture.
  std::map<std::string, std::string> constants;

 private:
  void read_rope(int64_t head_size, double rotated);
  void read_yarn(const Fields& rope, int64_t original_context);
  std::vector<bool> windowed_layers(int64_t first) const;
  void set_window(const std::vector<bool>& windowed, std::optional<int64_t> fallback);

  std::string architecture_;
  std::vector<int32_t> rope_sections_ = {11, 11, 10};
  int64_t layers_ = 0;
  int64_t context_ = 0;
};

}  // namespace packdot
