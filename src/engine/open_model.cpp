#include "packdot/open_model.h"

#include "core/check.h"
#include "families/family.h"
#include "io/convert.h"
#include "io/flux/parts.h"
#include "io/hub/locate.h"
#include "io/tokenizer_keys.h"
#include "packdot/hub.h"
#include "packdot/model_spec.h"
#include "packdot/quantize.h"
#include "packdot/tokenizer.h"

namespace packdot {
namespace {

/// What the start of one GGUF file can tell. A later part of a split one has only tensors.
void check_header(const Checkpoint& header, const OpenOptions& options) {
  const bool runs = options.use != ModelUse::Tensors;
  if (!runs && options.type.empty()) return;
  check_readable(header);
  if (header.metadata.integer("split.no").value_or(0) > 0) return;
  const bool image =
      is_image_transformer(header) || header.metadata.text("general.architecture") == "flux";
  if (image && options.use == ModelUse::Serving) return;
  if (!runs) {
    if (!image && !options.quantize.force) check_known_model(header);
    return;
  }
  spec_of(header.metadata);
  if (options.use != ModelUse::Logits && options.tokenizer.empty() &&
      tokenizer_keys::has_tokenizer(header.metadata)) {
    static_cast<void>(Tokenizer(header.metadata));
  }
}

bool is_served_image(const Checkpoint& model, ModelUse use) {
  return use == ModelUse::Serving && is_image_transformer(model);
}

void check_use(const Checkpoint& model, ModelUse use) {
  if (use == ModelUse::Tensors || is_served_image(model, use)) return;
  model_spec(model);
  if (use != ModelUse::Logits) tokenizer_keys::check_has_tokenizer(model.metadata);
}

}  // namespace

Checkpoint open_model(std::string_view name, const OpenOptions& options) {
  // A mistyped type or tokenizer is refused before a long download.
  if (options.use == ModelUse::Serving) {
    check_linear_types({options.type});
  } else if (!options.type.empty()) {
    main_format(options.type);
  }
  const std::filesystem::path tokenizer =
      options.tokenizer.empty() ? "" : locate_metadata(options.tokenizer, options.progress);

  Checkpoint model;
  hub::locate(name,
              {.progress = options.progress,
               .model_card = options.use == ModelUse::Tensors,
               .check_header = [&](const Checkpoint& header) { check_header(header, options); },
               .open =
                   [&](const std::filesystem::path& path) {
                     model = flux::open_any(path, tokenizer);
                     check_use(model, options.use);
                   }});
  if (is_served_image(model, options.use)) return model;
  check(options.loras.empty() || !is_image_transformer(model),
        "an image model takes its LoRA files as it makes pictures");
  for (const Lora& lora : options.loras)
    model.adapters.push_back(open_adapter(lora, model, options.progress));
  if (options.use != ModelUse::Tensors)
    return options.type.empty() ? model : quantize_base(model, options.type, options.quantize);
  return options.type.empty() ? merge_adapters(model, options.quantize.threads)
                              : quantize_model(model, options.type, options.quantize);
}

Adapter open_adapter(const Lora& lora, const Checkpoint& base, const Progress& progress) {
  Adapter adapter;
  const auto read = [&](const std::filesystem::path& path) {
    adapter = read_adapter({path, lora.scale}, base);
  };
  if (hub::locate_adapter(lora.path.string(), {.progress = progress, .open = read}) != lora.path)
    adapter.name = lora.path;
  return adapter;
}

DraftOptions open_draft(std::string_view name, const OpenOptions& options) {
  if (const std::optional<DraftSource> source = find_draft_source(name)) return {*source};
  try {
    return {.model = std::make_shared<Checkpoint>(open_model(name, options))};
  } catch (const Error& error) {
    fail_like(error, "drafts come from auto, none, ngram, mtp or a model: {}", error.what());
  }
}

Checkpoint quantize_model(const Checkpoint& source, std::string_view type,
                          const QuantizeOptions& options) {
  return is_image_transformer(source) ? quantize_transformer(source, type, options)
                                      : quantize(source, type, options);
}

}  // namespace packdot
