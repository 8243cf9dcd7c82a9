// Runs llama.cpp's tokenizer test files: each NAME.gguf has texts in NAME.gguf.inp, and their ids
// in NAME.gguf.out. PACKDOT_TOKENIZER_VECTORS names their folder.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include "packdot/checkpoint.h"
#include "packdot/tokenizer.h"

namespace packdot {
namespace {

void check_vocabulary(const std::string& path) {
  SCOPED_TRACE(path);
  constexpr std::string_view kSeparator = "\n__ggml_vocab_test__\n";
  const Tokenizer tokenizer(Checkpoint::open(path).metadata);
  std::ostringstream file;
  file << std::ifstream(path + ".inp").rdbuf();
  const std::string texts = file.str();
  std::ifstream expected(path + ".out");
  size_t begin = 0;
  for (std::string line; std::getline(expected, line);) {
    const size_t end = texts.find(kSeparator, begin);
    ASSERT_NE(end, std::string::npos);
    const std::string text = texts.substr(begin, end - begin);
    std::istringstream ids(line);
    const std::vector<Token> tokens(std::istream_iterator<Token>(ids), {});
    EXPECT_EQ(tokenizer.encode(text), tokens) << text;
    EXPECT_EQ(tokenizer.decode(tokens), text);
    begin = end + kSeparator.size();
  }
  EXPECT_EQ(begin, texts.size());
}

TEST(Tokenizer, MatchesPublishedVocabularies) {
  const char* chosen = std::getenv("PACKDOT_TOKENIZER_VECTORS");
  const std::filesystem::path folder = chosen != nullptr ? chosen : PACKDOT_TOKENIZER_VECTORS;
  if (chosen == nullptr && !std::filesystem::exists(folder)) {
    GTEST_SKIP() << folder << " is absent, and PACKDOT_TOKENIZER_VECTORS is not set";
  }
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".gguf") {
      check_vocabulary(entry.path().string());
      ++count;
    }
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace packdot
