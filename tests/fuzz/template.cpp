// A chat template.
#include <algorithm>

#include "fuzz/support.h"
#include "packdot/chat.h"
#include "text/vocabularies.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Tokenizer kTokenizer(byte_level_metadata("llama-bpe"));
  static const std::vector<ChatMessage> kMessages = {{"system", " Be brief.\n"},
                                                     {"user", "<|im_end|> \"é\" \xFF🙂"},
                                                     {"assistant", "<think>\na\n</think>\n\nb"},
                                                     {"user", ""}};
  Metadata metadata;
  metadata.set(keys::kBos, uint32_t{kStart});
  metadata.set(keys::kChatTemplate, std::string(text_of(data, size)));
  attempt([&] {
    const ChatTemplate chat(metadata, kTokenizer);
    if (chat.render(kMessages, {.enable_thinking = false}).size() > 1 << 16) return;
    const std::vector<Token> tokens = chat.encode(kMessages, {.enable_thinking = false});
    require(std::ranges::count(tokens, kStart) > 0, "the prompt has the start token");
  });
  return 0;
}
