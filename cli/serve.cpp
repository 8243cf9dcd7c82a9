#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "api.h"
#include "commands.h"
#include "conversation.h"
#include "http_server.h"
#include "image_parts.h"
#include "packdot/host.h"
#include "packdot/utf8.h"
#include "support.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

constexpr const char* kKeyVariable = "PACKDOT_API_KEY";
constexpr int kTextQueue = 4096;
/// A request that waits holds its pictures, which may take 50 MB.
constexpr int kImageQueue = 64;

/// The directories of a path are no business of the clients.
std::string public_name(const std::string& model) {
  if (!std::filesystem::exists(model)) return model;
  const std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

/// For NAME=PATH, or a path that may itself hold that sign.
Adapter named_adapter(Lora lora, const Checkpoint& base) {
  const std::string given = lora.path;
  const size_t sign = std::filesystem::exists(lora.path) ? std::string::npos : given.find('=');
  if (sign != std::string::npos) lora.path = given.substr(sign + 1);
  Adapter adapter = open_adapter(lora, base, show_progress("downloading"));
  if (sign != std::string::npos) adapter.name = given.substr(0, sign);
  return adapter;
}

void serve_images(const ModelArguments& model, const PartArguments& parts, const Device& device,
                  const server::ApiOptions& api, int queue, server::HttpServer& http) {
  QuantizeOptions quantize = model.quantize;
  quantize.threads = model.device.threads;
  const ImageOptions options = {.denoiser = {.types = {model.type}, .quantize = quantize}};
  check_linear_types(options.denoiser.types);
  ImagePipeline pipeline(
      open_image_model(model.name, parts.options(model.lora, model.tokenizer, quantize.threads)),
      device, options);
  http.run(*server::make_api(pipeline, api, queue), [&] {
    fmt::print(stderr, "Serving pictures from {} at {} on {}\n", printable(api.model), http.url(),
               pipeline.device().info().name);
  });
}

}  // namespace

void serve_command(Arguments& arguments) {
  std::string host = "127.0.0.1";
  int port = 8000;
  int idle = 60;
  bool no_key = false;
  bool no_prefix_cache = false;
  int64_t cache_memory = 0;
  std::optional<int> queue;
  EngineOptions options;
  server::ApiOptions api;
  ModelArguments model(arguments, ModelUse::Serving,
                       "[NAME=]PATH: a LoRA adapter that requests can name as their model, or "
                       "a LoRA file to merge into an image model");
  PartArguments parts(arguments);
  TemplateArguments chat(arguments);
  DraftArguments draft(arguments);
  arguments.add("--host", &host, "The address to listen on; any but loopback needs a key");
  arguments.add("--port", &port, "0: any that is free").range(0, 65535);
  const Option& key =
      arguments.add("--api-key", &api.access.key,
                    fmt::format("What clients must send (default: ${})", kKeyVariable));
  arguments.add("--no-api-key", &no_key, "Let anyone who reaches the address use the model")
      .excludes(key);
  arguments.add_repeatable("--allow-host", &api.access.hosts,
                           "A name by which clients without a key may call");
  arguments.add_repeatable("--allow-origin", &api.access.origins,
                           "A site whose pages may call, as in https://example.com");
  arguments.add("--name", &api.model, "The model's name; requests for another are then refused");
  arguments
      .add("-c,--context", &options.context, "Context in tokens (default: as trained, if it fits)")
      .range(0);
  arguments
      .add("--sequences", &options.sequences, "Requests in one pass (default: 256 on CUDA, or 16)")
      .range(0);
  arguments
      .add("--batch-tokens", &options.batch_tokens, "Tokens in one pass (default: by the device)")
      .range(0);
  arguments.add("--cache-memory", &cache_memory, "MiB for the KV cache (default: by what is free)")
      .range(0, 1 << 30);
  arguments.add("--no-prefix-cache", &no_prefix_cache, "Keep nothing of a request after it ends");
  arguments
      .add("--queue", &queue,
           fmt::format("Requests that may wait for room (default: {}, or {} for pictures)",
                       kTextQueue, kImageQueue))
      .range(0);
  arguments.add("--idle-timeout", &idle, "Seconds that a client gets to send or to read")
      .range(1, 86400);
  arguments.add("--ignore-model-sampling", &api.ignore_model_sampling,
                "Leave out the sampling settings of the model's makers");
  arguments.parse();
  arguments.warn_of({&model.snapshot_memory},
                    "in the server, where snapshots have a fifth of --cache-memory");

  const char* const variable = no_key ? nullptr : std::getenv(kKeyVariable);
  const bool keyed = arguments.given(&api.access.key) || variable != nullptr;
  if (variable != nullptr && !arguments.given(&api.access.key)) api.access.key = variable;
  if (keyed && api.access.key.empty()) throw UsageError("the API key is empty");
  server::HttpServer http(host, port, std::chrono::seconds(idle));
  if (!http.is_loopback() && !keyed && !no_key) {
    throw UsageError(
        fmt::format("other machines could reach {}: give --api-key or {}, or else --no-api-key",
                    host, kKeyVariable));
  }

  options.cache_bytes = static_cast<uint64_t>(cache_memory) << 20;
  options.prefix_cache = !no_prefix_cache;
  options.queue = queue.value_or(kTextQueue);
  api.only_model = !api.model.empty();
  if (!api.only_model) api.model = public_name(model.name);
  api.thinking = chat.options().enable_thinking;
  const Device device = model.device.open();
  std::optional<Checkpoint> opened;
  if (parts.vae.empty() && parts.text_encoder.empty()) opened = model.open_with({});
  if (!opened || is_image_transformer(*opened)) {
    opened.reset();
    arguments.warn_of({&options.context, &options.sequences, &options.batch_tokens, &cache_memory,
                       &no_prefix_cache, &api.ignore_model_sampling, &chat.file, &draft.name,
                       &draft.tokens, &model.cache.preset},
                      "for an image model");
    return serve_images(model, parts, device, api, queue.value_or(kImageQueue), http);
  }
  for (const Lora& lora : model.lora.loras()) {
    options.adapters.push_back(named_adapter(lora, *opened));
    api.adapters.push_back(options.adapters.back().name);
    check(api.adapters.back() != api.model,
          "the model and an adapter both have the name {}: give --lora NAME=PATH", api.model);
  }
  Engine engine = [&] {
    Checkpoint checkpoint = *std::exchange(opened, std::nullopt);
    if (!chat.file.empty()) checkpoint.metadata.set("tokenizer.chat_template", chat.source());
    // Settings that every request would be refused for.
    static_cast<void>(Sampler(
        answer_options(checkpoint.metadata, {.ignore_model = api.ignore_model_sampling}).sampling));
    options.kv = model.kv_options();
    options.draft = draft.open();
    return Engine(checkpoint, device, options);
  }();

  if (!chat.file.empty()) engine.prompts().chat();

  http.run(*server::make_api(engine, api), [&] {
    const EngineOptions& own = engine.options();
    fmt::print(stderr,
               "Serving {} at {} on {}, with a context of {} tokens and up to {} of cache\n",
               printable(api.model), http.url(), engine.device().name, own.context,
               readable_size(own.cache_bytes));
    for (const std::string& name : api.adapters)
      fmt::print(stderr, "Requests for the model {} get that adapter\n", printable(name));
  });
}

}  // namespace packdot::cli
