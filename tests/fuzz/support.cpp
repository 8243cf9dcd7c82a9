#include "fuzz/support.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "core/check.h"
#include "io/json_file.h"
#include "packdot/chat.h"
#include "text/unicode.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace packdot::fuzz {
namespace {

using nlohmann::json;

struct Folder {
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "packdot-fuzz-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
    path = name;
  }
  ~Folder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

void list_values(json& value, std::vector<json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (json& child : value) list_values(child, all);
}

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 16);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

void change_a_value(json& root, std::minstd_rand& random) {
  static const json kEdges = json::parse(R"([null, true, false, "", "..", [], {}, 0, 1, -1, 0.5, 16,
      255, 2147483647, 2147483648, 4294967296, 9223372036854775807, 18446744073709551615, 1e300])");
  std::vector<json*> all;
  list_values(root, all);
  json& value = *all[random() % all.size()];
  const json other = *all[random() % all.size()];
  if (const auto way = random() % 4; way == 0) {
    value = kEdges[random() % kEdges.size()];
  } else if (way == 1) {
    value = other;
  } else if (value.is_string()) {
    value = mutated(value);
  } else if (value.is_number()) {
    const uint64_t number = value.is_number_integer() ? value.get<uint64_t>() : 1;
    value = way == 2 ? number + random() % 5 - 2 : number << random() % 32;
  } else if (value.is_structured() && !value.empty()) {
    const auto child = std::next(value.begin(), random() % value.size());
    if (way == 2) {
      value.erase(child);
    } else if (value.is_array()) {
      value.push_back(other);
    } else {
      value[mutated(child.key())] = json(*child);
    }
  }
}

}  // namespace

void attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    require(*error.what() != '\0', "a refusal names its cause");
  }
}

void require(bool promise, std::string_view what) {
  if (promise) return;
  fmt::print(stderr, "it is not true that {}\n", what);
  std::abort();
}

const std::filesystem::path& folder() {
  static const Folder kFolder;
  return kFolder.path;
}

std::filesystem::path put(std::string_view name, std::string_view bytes) {
  std::filesystem::path path = folder() / name;
  std::filesystem::remove(path);  // it may still be mapped
  require((std::ofstream(path) << bytes).flush().good(), "the input can be written");
  return path;
}

void read_all(const Checkpoint& checkpoint) {
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    attempt([&] { dequantize(tensor.read()); });
  }
}

void use_tokenizer(const Metadata& metadata, std::string_view text) {
  const Tokenizer tokenizer(metadata);
  for (const bool control : {false, true}) {
    const std::vector<Token> tokens =
        tokenizer.encode(text, {.start = control, .control = control});
    for (const Token token : tokens) {
      require(token >= 0 && token < tokenizer.size(), "tokens are in the vocabulary");
    }
    tokenizer.decode(tokens);
    TextStream stream(tokenizer);
    for (const Token token : tokens) {
      const std::string part = stream.push(token);
      require(valid_prefix(part) == part.size(), "streamed text is whole UTF-8");
    }
  }
  ChatTemplate(metadata, tokenizer).encode({{{"user", std::string(text)}}});
}

size_t mutate_json(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  std::string text;
  if (random() % 8 != 0) {
    attempt([&] {
      json root = parse_json(text_of(data, size), "the input");
      change_a_value(root, random);
      text = root.dump(-1, ' ', false, json::error_handler_t::replace);
    });
  }
  if (text.empty() || text.size() > most) return LLVMFuzzerMutate(data, size, most);
  std::ranges::copy(text, data);
  return text.size();
}

}  // namespace packdot::fuzz
