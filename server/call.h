// What the endpoints have in common: each reads its request into a Call, and has a Writer.
#pragma once

#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "api.h"
#include "packdot/json.h"

namespace packdot::server {

using Value = nlohmann::ordered_json;

struct Service {
  Engine& engine;
  ApiOptions options;
};

/// Puts the engine's responses into the words of one API.
class Writer {
 public:
  virtual ~Writer() = default;

  virtual Value whole(std::span<const Response> all) = 0;

  /// These give the events of a stream. `so_far` ends with `next`.
  virtual std::string begin() { return {}; }
  virtual std::string part(size_t /*index*/, const Response& /*next*/, const Response& /*so_far*/) {
    return {};
  }
  virtual std::string end(std::span<const Response> /*all*/) { return {}; }
  virtual std::string failure(const Value& error);
};

/// For the APIs whose answer is a list of blocks, which a stream opens and closes in turn.
class BlockWriter : public Writer {
 public:
  std::string part(size_t index, const Response& next, const Response& so_far) final;

 protected:
  enum class Kind : uint8_t { Reasoning, Text, Call };
  struct Block {
    Kind kind;
    std::string text;  ///< a call's arguments
    std::string id;    ///< these two only of a call
    std::string name;
  };

  static std::vector<Block> blocks_of(const Response& response);
  /// Those that the stream has had.
  const std::vector<Block>& blocks() const { return blocks_; }

  /// All are of the last block, which is opened before it has any text.
  virtual std::string open(const Block& block) = 0;
  virtual std::string extend(const Block& block, const std::string& more) = 0;
  virtual std::string close(const Block& block) = 0;

 private:
  std::vector<Block> blocks_;
};

struct Call {
  std::vector<Request> requests;
  std::unique_ptr<Writer> writer;
  bool stream = false;
};

Call chat_completions(const Json& body, const Service& service);
Call completions(const Json& body, const Service& service);
Call responses(const Json& body, const Service& service);
Call messages(const Json& body, const Service& service);
Call embeddings(const Json& body, const Service& service);
Value count_tokens(const Json& body, const Service& service);
Value tokenize(const Json& body, const Service& service);

/// Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Value& value);
/// A server-sent event. A named one takes its name from the "type".
std::string event(const Value& data);
std::string named_event(const Value& data);
std::string new_id(std::string_view prefix);
int64_t seconds_now();
bool ran_out(const Response& response);

}  // namespace packdot::server
