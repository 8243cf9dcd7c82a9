#include "io/hf_tokenizer.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/check.h"
#include "io/family_tokens.h"
#include "io/hf_extras.h"
#include "io/input_file.h"
#include "io/json_file.h"
#include "io/pre_tokenizers.h"
#include "io/tokenizer_keys.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;
namespace keys = tokenizer_keys;
using keys::TokenType;
using nlohmann::json;

/// A member, or null if there is none.
const json& member(const json& object, std::string_view name) {
  static const json kNull;
  const auto found = object.find(std::string(name));
  return found == object.end() ? kNull : *found;
}

bool is_type(const json& step, const char* type) { return member(step, "type") == type; }

json read_optional(const fs::path& path) {
  return is_present(path) ? read_json_file(path) : json::object();
}

/// The members of two optional files. Those of the second win, unless they are null.
json read_layered(const fs::path& under, const fs::path& over) {
  json result = read_optional(under);
  json top = read_optional(over);
  for (auto& [name, value] : top.items()) {
    if (!value.is_null()) {
      result[name] = std::move(value);
    }
  }
  return result;
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened.
std::vector<json> steps_of(const json& stage, std::string_view children) {
  if (!is_type(stage, "Sequence")) {
    return stage.is_null() ? std::vector<json>() : std::vector<json>(1, stage);
  }
  std::vector<json> steps;
  for (const json& child : member(stage, children)) {
    std::ranges::move(steps_of(child, children), std::back_inserter(steps));
  }
  return steps;
}

[[noreturn]] void refuse(std::string_view stage, const json& step) {
  fail("the {} {:.300} is not supported", stage, step.dump(-1, ' ', true));
}

class TokenTable {
 public:
  TokenTable(const json& tokenizer, const json& config, int64_t size)
      : vocab_(member(member(tokenizer, "model"), "vocab")) {
    check(size <= keys::kMaxTokens, "the model has {} tokens; the limit is {}", size,
          keys::kMaxTokens);
    check(vocab_.is_object(), "model.vocab is missing");
    spellings_.resize(size);
    types_.resize(size, TokenType::Unused);
    most_added_ = member(tokenizer, "added_tokens").size();
    for (const json& added : member(tokenizer, "added_tokens")) {
      add(added.at("id"), added);
    }
    for (const auto& [spelling, id] : vocab_.items()) {
      // Some files list their added tokens here too.
      const auto index = numbered(id);
      const bool added = index ? flags_.contains(*index) : rowless_.contains(spelling);
      if (!added) put(id, spelling, TokenType::Normal);
    }
    // Tokens that were added after tokenizer.json was written are listed only here, and
    // transformers takes the flags from here too.
    for (const auto& [key, added] : member(config, "added_tokens_decoder").items()) {
      const json id = json::parse(key, nullptr, false);
      if (const auto index = numbered(id); index && types_[*index] == TokenType::Unused) {
        add(id, added);
      } else if (index && flags_.contains(*index) &&
                 member(added, "content") == spellings_[*index]) {
        flags_[*index].update(added);
      }
    }
  }

  size_t size() const { return spellings_.size(); }

  /// Finds a token of the BPE model, quickly.
  std::optional<uint32_t> merged(const std::string& spelling) const {
    return numbered(member(vocab_, spelling));
  }

  /// Finds any token, given as its text or as an object with that "content".
  std::optional<uint32_t> named(const json& token) const {
    const json& content = content_of(token);
    if (!content.is_string() || content == "") {
      return std::nullopt;
    }
    const auto found = std::ranges::find(spellings_, content.get<std::string>());
    return numbered(found - spellings_.begin());
  }

  /// Leaves out ids that the model cannot produce: configurations often keep a class's defaults.
  std::optional<uint32_t> numbered(const json& id) const {
    const int64_t index = id.is_number_integer() ? id.get<int64_t>() : -1;
    return index >= 0 && index < std::ssize(spellings_) ? std::optional<uint32_t>(index)
                                                        : std::nullopt;
  }

  void retype(std::optional<uint32_t> id, TokenType type) {
    if (id) {
      types_[*id] = type;
    }
  }

  /// Gemma 3 adds its runs of spaces under their marked spellings, which no text has.
  void unmark_added_spaces() {
    for (const auto& [id, token] : flags_) {
      std::string_view rest = spellings_[id];
      size_t spaces = 0;
      for (; rest.starts_with(keys::kSpaceMark); ++spaces)
        rest.remove_prefix(keys::kSpaceMark.size());
      if (rest.empty() && spaces > 1 && types_[id] == TokenType::UserDefined &&
          merged(spellings_[id]) == id)
        spellings_[id].assign(spaces, ' ');
    }
  }

  void write(Metadata& metadata) const {
    std::vector<std::string> spellings = spellings_;
    std::vector<int32_t> types;
    for (size_t id = 0; id < size(); ++id) {
      types.push_back(static_cast<int32_t>(types_[id]));
      if (types_[id] == TokenType::Unused) {
        spellings[id] = fmt::format("[PAD{}]", id);  // llama.cpp needs them to be distinct
      }
    }
    metadata.set(keys::kTokens, std::move(spellings));
    metadata.set(keys::kTypes, std::move(types));
    for (const auto& [flag, key] : {std::pair("lstrip", keys::kLstrip),
                                    {"rstrip", keys::kRstrip},
                                    {"single_word", keys::kSingleWord},
                                    {"normalized", keys::kNormalized}}) {
      std::vector<int32_t> ids;
      for (const auto& [id, token] : flags_) {
        if (member(token, flag) == true) ids.push_back(static_cast<int32_t>(id));
      }
      if (!ids.empty()) metadata.set(key, std::move(ids));
    }
  }

  /// An added token that the model has no row for, often one for padding, does harm only if a
  /// prompt needs it.
  void check_unneeded(const json& config, const Metadata& metadata) const {
    const std::string source = metadata.text(keys::kChatTemplate).value_or("");
    for (const std::string& spelling : rowless_) {
      const auto is_named = [&](const char* key) {
        return content_of(member(config, key)) == spelling;
      };
      check(!is_named("bos_token") && !is_named("eos_token") &&
                source.find(spelling) == std::string::npos,
            "prompts need the token {:.100}, which does not fit the model's vocabulary of {}",
            spelling, size());
    }
  }

 private:
  static const json& content_of(const json& token) {
    return token.is_object() ? member(token, "content") : token;
  }

  void add(const json& id, const json& token) {
    // An id far past the end is the mark of another model's tokenizer.
    if (id.is_number_unsigned() && id >= size() && id < size() + most_added_) {
      rowless_.insert(token.at("content").get<std::string>());
      return;
    }
    put(id, token.at("content"),
        member(token, "special") == true ? TokenType::Control : TokenType::UserDefined);
    flags_[id.get<uint32_t>()] = token;
  }

  void put(const json& id, const std::string& spelling, TokenType type) {
    const auto index = numbered(id);
    if (!index) {
      fail("the token id {} does not fit the model's vocabulary of {}", id.dump(), size());
    }
    spellings_[*index] = spelling;
    types_[*index] = type;
  }

  const json& vocab_;
  std::vector<std::string> spellings_;
  std::vector<TokenType> types_;
  std::map<uint32_t, json> flags_;  ///< the entries of the added tokens
  std::set<std::string> rowless_;
  size_t most_added_ = 0;
};

/// Older files write a merge as "left right", newer ones as a pair.
std::pair<std::string, std::string> halves(const json& merge) {
  if (merge.is_array()) {
    return {merge.at(0).get<std::string>(), merge.at(1).get<std::string>()};
  }
  const auto text = merge.get<std::string>();
  const size_t space = text.find(' ', 1);
  check(space != std::string::npos, "a merge is not two tokens");
  return {text.substr(0, space), text.substr(space + 1)};
}

void import_merges(const json& model, Metadata& metadata) {
  std::vector<std::string> merges;
  for (const json& merge : model.at("merges")) {
    const auto [left, right] = halves(merge);
    merges.push_back(left + ' ' + right);
  }
  metadata.set(keys::kMerges, std::move(merges));
}

std::vector<std::string> patterns_of(const json& stage) {
  std::vector<std::string> patterns;
  for (const json& step : steps_of(stage, "pretokenizers")) {
    const json& regex = member(member(step, "pattern"), "Regex");
    const bool inverted = member(step, "invert") == true;
    // Removing what does not match removes nothing, where a pattern matches every character.
    const bool isolates = member(step, "behavior") == (inverted ? "Removed" : "Isolated");
    if (is_type(step, "ByteLevel") && member(step, "add_prefix_space") != true) {
      if (member(step, "use_regex") != false) {
        patterns.emplace_back(keys::kGpt2Pattern);
      }
    } else if (is_type(step, "Digits")) {
      patterns.emplace_back(member(step, "individual_digits") == true ? keys::kDigitPattern
                                                                      : keys::kNumberPattern);
    } else if (is_type(step, "Split") && regex.is_string() && isolates &&
               (!inverted || regex.get<std::string>().ends_with(R"(|\s+)"))) {
      std::string& pattern = patterns.emplace_back();
      for (const char c : regex.get<std::string>()) {
        pattern += c == '\r' ? "\\r" : c == '\n' ? "\\n" : std::string(1, c);
      }
    } else {
      refuse("pre-tokenizer", step);
    }
  }
  return patterns;
}

const keys::PreTokenizer& recognise(const json& stage, const TokenTable& table,
                                    Metadata& metadata) {
  std::vector<std::string> patterns = patterns_of(stage);
  patterns.resize(std::max(patterns.size(), keys::PreTokenizer().patterns.size()));
  for (const bool single_digits : {false, true}) {
    for (const keys::PreTokenizer& known : keys::kPreTokenizers) {
      const keys::PreTokenizer pre = single_digits ? known.with_single_digits() : known;
      if (!std::ranges::equal(patterns, pre.patterns, std::equal_to())) continue;
      if (!known.telltale.empty() && !table.named(known.telltale)) continue;
      if (single_digits) metadata.set(keys::kSingleDigits, true);
      return known;
    }
  }
  refuse("pre-tokenizer", stage);
}

void import_byte_level(const json& tokenizer, const TokenTable& table, Metadata& metadata) {
  const keys::PreTokenizer& pre = recognise(member(tokenizer, "pre_tokenizer"), table, metadata);
  metadata.set(keys::kModel, std::string(keys::kByteLevelModel));
  metadata.set(keys::kPre, std::string(pre.names[0]));

  const std::vector<json> normalizers = steps_of(member(tokenizer, "normalizer"), "normalizers");
  for (const json& step : normalizers) {
    if (!is_type(step, "NFC")) {
      refuse("normalizer", step);
    }
  }
  if (const bool nfc = !normalizers.empty(); nfc != pre.nfc) {
    metadata.set(keys::kNfc, nfc);
  }
  const json& model = member(tokenizer, "model");
  if (const bool whole = member(model, "ignore_merges") == true; whole != pre.whole_pieces) {
    metadata.set(keys::kWholePieces, whole);
  }
  import_merges(model, metadata);
}

/// Spaces are marked either by normalizers or, in newer files, by a Metaspace pre-tokenizer.
void import_space_rules(const json& tokenizer, Metadata& metadata) {
  const std::string mark(keys::kSpaceMark);
  bool marked = false;
  bool prefix = false;
  for (const json& step : steps_of(member(tokenizer, "normalizer"), "normalizers")) {
    if (is_type(step, "Prepend") && member(step, "prepend") == mark) {
      prefix = true;
    } else if (is_type(step, "Replace") && member(member(step, "pattern"), "String") == " " &&
               member(step, "content") == mark) {
      marked = true;
    } else {
      refuse("normalizer", step);
    }
  }
  const auto spans_words = [&] {
    const auto& vocab = tokenizer.at("model").at("vocab").get_ref<const json::object_t&>();
    return std::ranges::any_of(
        vocab, [&](const auto& token) { return token.first.find(mark, 1) != std::string::npos; });
  };
  for (const json& step : steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers")) {
    // Gemma's files cut at spaces, of which the normalizer has left none.
    if (marked && is_type(step, "Split") && member(member(step, "pattern"), "String") == " " &&
        member(step, "invert") != true)
      continue;
    if (!is_type(step, "Metaspace") || member(step, "replacement") != mark ||
        (member(step, "split") != false && spans_words())) {
      refuse("pre-tokenizer", step);
    }
    if (!std::exchange(marked, true)) metadata.set(keys::kPrependScheme, std::string("never"));
    const std::string scheme = step.value("prepend_scheme", "always");
    if (!prefix && scheme != "never" && member(step, "add_prefix_space") != false) {
      prefix = true;
      metadata.set(keys::kPrependScheme, scheme);
    }
  }
  check(marked, "only byte-level and SentencePiece BPE are supported, and this is neither");
  metadata.set(keys::kAddSpacePrefix, prefix);
}

/// A token's score is minus the rank of the first merge that forms it.
void import_scores(const json& model, const TokenTable& table, Metadata& metadata) {
  const json& merges = model.at("merges");
  std::vector<float> scores(table.size(), -static_cast<float>(merges.size()));
  for (size_t rank = merges.size(); rank-- > 0;) {
    const auto [left, right] = halves(merges.at(rank));
    if (const auto id = table.merged(left + right)) {
      scores[*id] = -static_cast<float>(rank);
    }
  }
  metadata.set(keys::kScores, std::move(scores));
}

void import_sentence_piece(const json& tokenizer, TokenTable& table, Metadata& metadata) {
  import_space_rules(tokenizer, metadata);
  const json& model = member(tokenizer, "model");
  if (table.named(keys::kGemma4Tokens.telltale)) {
    metadata.set(keys::kModel, std::string(keys::kGemmaModel));
    import_merges(model, metadata);
    // llama.cpp shows them to its reader of answers only if they have this type.
    for (const std::string_view mark : keys::kGemma4Tokens.marks)
      table.retype(table.named(mark), TokenType::UserDefined);
  } else {
    metadata.set(keys::kModel, std::string(keys::kSentencePieceModel));
    import_scores(model, table, metadata);
    table.unmark_added_spaces();
  }
  for (int byte = 0; byte < 256 && member(model, "byte_fallback") == true; ++byte) {
    table.retype(table.merged(fmt::format("<0x{:02X}>", byte)), TokenType::Byte);
  }
  table.retype(table.named(member(model, "unk_token")), TokenType::Unknown);
}

/// The token that the post-processor puts before a text, or null.
json leading_token(const json& tokenizer) {
  for (const json& step : steps_of(member(tokenizer, "post_processor"), "processors")) {
    if (is_type(step, "TemplateProcessing")) {
      return member(member(step.at("single").at(0), "SpecialToken"), "id");
    }
  }
  return {};
}

/// The one that it puts after a text, or null.
json trailing_token(const json& tokenizer) {
  for (const json& step : steps_of(member(tokenizer, "post_processor"), "processors")) {
    if (is_type(step, "TemplateProcessing") && step.at("single").size() > 1)
      return member(member(step.at("single").back(), "SpecialToken"), "id");
  }
  return {};
}

void import_special_tokens(const fs::path& folder, const json& tokenizer, const json& config,
                           const TokenTable& table, Metadata& metadata) {
  json model = read_layered(folder / "config.json", folder / "generation_config.json");
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (json own = member(member(model, "text_config"), key); member(model, key).is_null())
      model[key] = std::move(own);
  }
  const auto set = [&](std::string_view key, std::optional<uint32_t> id,
                       std::optional<uint32_t> otherwise = {}) {
    if (id || otherwise) {
      metadata.set(key, id ? *id : *otherwise);
    }
  };
  const json leading = leading_token(tokenizer);
  set(keys::kBos, table.named(leading.is_null() ? member(config, "bos_token") : leading),
      table.numbered(member(model, "bos_token_id")));
  const json& add_bos = member(config, "add_bos_token");
  metadata.set(keys::kAddBos, keys::needs_start(metadata) ||
                                  (add_bos.is_boolean() ? add_bos == true : !leading.is_null()));
  const json trailing = trailing_token(tokenizer);
  if (member(config, "add_eos_token") == true || !trailing.is_null())
    metadata.set(keys::kAddEos, true);
  set(keys::kUnknown, table.named(member(member(tokenizer, "model"), "unk_token")),
      table.named(member(config, "unk_token")));
  set(keys::kPadding, table.named(member(config, "pad_token")));

  std::vector<int32_t> ends;
  const auto add_end = [&](std::optional<uint32_t> id) {
    if (id && std::ranges::count(ends, static_cast<int32_t>(*id)) == 0) {
      ends.push_back(static_cast<int32_t>(*id));
    }
  };
  add_end(table.named(trailing));  // the first is the one that is appended
  add_end(table.named(member(config, "eos_token")));
  for (const json& id : member(model, "eos_token_id")) {  // a lone number iterates as itself
    add_end(table.numbered(id));
  }
  if (!ends.empty()) {
    set(keys::kEos, ends.front());
  }
  if (ends.size() > 1) {
    // llama.cpp reads no list of them.
    set(keys::kEot, ends.back());
    if (ends.size() > 2) set(keys::kEom, ends[ends.size() - 2]);
    metadata.set(keys::kAllEos, std::move(ends));
  }
}

TokenTable import_model(const json& tokenizer, const json& config, int64_t vocabulary,
                        Metadata& metadata) {
  const json& model = member(tokenizer, "model");
  if (!is_type(model, "BPE") && !(member(model, "type").is_null() && model.contains("merges"))) {
    refuse("tokenizer model", member(model, "type"));
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    check(member(model, affix).is_null() || member(model, affix) == "", "{} is not supported",
          affix);
  }
  const json& dropout = member(model, "dropout");
  check(dropout.is_null() || dropout == 0, "dropout of merges is not supported");
  TokenTable table(tokenizer, config, vocabulary);
  if (std::ranges::any_of(steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers"),
                          [](const json& step) { return is_type(step, "ByteLevel"); })) {
    import_byte_level(tokenizer, table, metadata);
  } else {
    import_sentence_piece(tokenizer, table, metadata);
  }
  table.write(metadata);
  return table;
}

}  // namespace

void import_tokenizer(const fs::path& path, int64_t vocabulary, Metadata& metadata) {
  const fs::path folder = path.parent_path();
  const json tokenizer = read_json_file(path, kTokenizerJsonLimits);
  const json config =
      read_layered(folder / "special_tokens_map.json", folder / "tokenizer_config.json");
  try {
    const TokenTable table =
        about(path.string(), [&] { return import_model(tokenizer, config, vocabulary, metadata); });
    import_special_tokens(folder, tokenizer, config, table, metadata);
    import_chat_templates(folder, config, metadata);
    about(path.string(), [&] { table.check_unneeded(config, metadata); });
  } catch (const json::exception& error) {
    fail("the tokenizer in {} is malformed: {}", folder.string(), error.what());
  }
}

}  // namespace packdot
