#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/draft_options.h"
#include "packdot/error.h"
#include "packdot/export.h"
#include "packdot/image_pipeline.h"

namespace packdot {

/// What a model must be fit for.
enum class ModelUse : uint8_t {
  Tensors,  ///< only reading or converting them; it may be an image model's transformer
  Logits,   ///< a LanguageModel
  Text,     ///< that, and a Tokenizer
  Serving,  ///< either that, or an image model's transformer, whose `type` is left to its pipeline
};

struct OpenOptions {
  ModelUse use = ModelUse::Logits;
  std::string type;  ///< if given, what the matrices are quantised to as they are read
  QuantizeOptions quantize;
  std::string tokenizer;  ///< as for Checkpoint::open, or a hub name
  Progress progress;      ///< of downloads
  /// A language model's, as for open_adapter. With ModelUse::Tensors they are merged, before any
  /// quantising. Otherwise they become Checkpoint::adapters.
  std::vector<Lora> loras;
};

/// Opens a path or a hub name, as in hub.h, and refuses a model that is not fit for its use. A GGUF
/// file on the hub is refused from its header, before the rest is downloaded.
PACKDOT_API Checkpoint open_model(std::string_view name, const OpenOptions& options = {});

/// read_adapter for a path or a hub name. The latter is then also the adapter's name.
PACKDOT_API Adapter open_adapter(const Lora& lora, const Checkpoint& base,
                                 const Progress& progress = {});

/// Takes a name for find_draft_source, or else opens a draft model as open_model does.
PACKDOT_API DraftOptions open_draft(std::string_view name, const OpenOptions& options = {});

/// What OpenOptions::type does: quantize_transformer for an image model's, and otherwise
/// `quantize`.
PACKDOT_API Checkpoint quantize_model(const Checkpoint& source, std::string_view type,
                                      const QuantizeOptions& options = {});

/// The model is only a transformer, and the options name nothing for this part.
class PACKDOT_API MissingPart : public Error {
 public:
  MissingPart(const std::string& message, ImagePart part) : Error(message), part(part) {}

  ImagePart part;
};

struct OpenImageOptions {
  std::string vae;           ///< a path or a hub name, if it is not the model's
  std::string text_encoder;  ///< likewise
  bool with_text_encoder = true;
  Progress progress;  ///< of downloads
  /// For the text encoder, as in OpenOptions. One that has none takes that of the model's pipeline.
  std::string tokenizer;
  std::vector<Lora> loras;  ///< a path may also be OWNER/NAME:FILE.safetensors
  int threads = 0;          ///< for merging them
};

/// Opens a diffusers pipeline, or a transformer and the parts that the options name. All that comes
/// from one repository on the hub comes from one revision.
PACKDOT_API ImageModel open_image_model(std::string_view name,
                                        const OpenImageOptions& options = {});

}  // namespace packdot
