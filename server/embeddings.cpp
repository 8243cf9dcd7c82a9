// /v1/embeddings.
#include <cmath>
#include <numeric>

#include "base64.h"
#include "settings.h"
#include "support.h"

namespace packdot::server {
namespace {

class EmbeddingWriter final : public Writer {
 public:
  EmbeddingWriter(std::string model, int64_t tokens, size_t dimensions, bool base64)
      : model_(std::move(model)), tokens_(tokens), dimensions_(dimensions), base64_(base64) {}

  Value whole(std::span<const Response> all) override {
    Value value = {{"object", "list"},
                   {"model", model_},
                   {"usage", {{"prompt_tokens", tokens_}, {"total_tokens", tokens_}}}};
    for (size_t i = 0; i < all.size(); ++i)
      value["data"].push_back(
          {{"object", "embedding"}, {"index", i}, {"embedding", encoded(all[i].embedding)}});
    return value;
  }

 private:
  Value encoded(std::vector<float> values) const {
    if (dimensions_ < values.size()) {
      values.resize(dimensions_);
      const float length =
          std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0F));
      for (float& value : values) value = length > 0 ? value / length : 0;
    }
    return base64_ ? Value(to_base64(std::as_bytes(std::span(values)))) : Value(values);
  }

  std::string model_;
  int64_t tokens_;
  size_t dimensions_;
  bool base64_;
};

}  // namespace

Call embeddings(const Json& body, const Service& service) {
  refuse_fields(body, {"truncate_prompt_tokens"});
  const std::string format = body["encoding_format"].maybe<std::string>().value_or("float");
  check(format == "float" || format == "base64", R"(encoding_format must be "float" or "base64")");
  Request request;
  if (const auto pooling = body["pooling"].maybe<std::string>()) {
    check(pooling == "last" || pooling == "mean", R"(pooling must be "last" or "mean")");
    request.pooling = pooling == "last" ? Pooling::Last : Pooling::Mean;
  } else {
    request.pooling = service.engine.pooling();
  }
  const int width = service.engine.config().width;
  const size_t dimensions = body["dimensions"] ? body["dimensions"].integer(1, width) : width;

  Call call;
  int64_t tokens = 0;
  for (std::vector<Token>& prompt :
       read_prompts(body["input"], service, {.start = true, .end = true})) {
    tokens += std::ssize(prompt);
    set_prompt(call.requests.emplace_back(request), std::move(prompt), service);
  }
  call.writer = std::make_unique<EmbeddingWriter>(service.options.model, tokens, dimensions,
                                                  format == "base64");
  return call;
}

}  // namespace packdot::server
