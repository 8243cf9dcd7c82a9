// The JSON files of a Hugging Face folder, as the members of one object, and a "text" to encode.
#include <nlohmann/json.hpp>

#include "fuzz/support.h"
#include "io/hf_folder.h"
#include "io/hf_tokenizer.h"
#include "io/json_file.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return mutate_json(data, size, most, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attempt([&] {
    nlohmann::json input = parse_json(text_of(data, size), "the input");
    if (!input.is_object()) return;
    for (const char* name : {"config.json", "generation_config.json", "special_tokens_map.json",
                             "tokenizer.json", "tokenizer_config.json"}) {
      put(name, input.contains(name) ? input[name].dump() : "{}");
    }
    attempt([] { read_hf_config(folder()); });
    Metadata metadata;
    import_tokenizer(folder() / "tokenizer.json", 40, metadata);
    use_tokenizer(metadata, input["text"].is_string() ? input["text"].get<std::string>() : "\xC3");
  });
  return 0;
}
