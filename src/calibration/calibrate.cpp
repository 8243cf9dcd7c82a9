#include "packdot/calibrate.h"

#include <algorithm>
#include <regex>
#include "packdot/adapter.h"

#include "calibration/layer_rounder.h"
#include "calibration/sample_text.h"
#include "calibration/sensitivity.h"
#include "calibration/size_search.h"
#include "core/math.h"
#include "core/names.h"
#include "families/tensor_table.h"
#include "formats/catalog.h"
#include "formats/group_rounder.h"
#include "io/convert.h"
#include "io/gguf_checkpoint.h"
#include "io/gguf_types.h"
#include "io/recipe.h"
#include "packdot/host.h"

namespace packdot {
namespace calibration {
namespace {

constexpr int64_t kChunkTokens = 512;
constexpr int64_t kSurveyTokens = 512;
constexpr int64_t kSurveyChunkTokens = 128;

class Writer {
 public:
  Writer(const Checkpoint& source, const CalibrateOptions& options)
      : source_(source),
        options_(options),
        subject_{
            source,
            model_spec(source),
            {Device::open(options.device, {options.quantize.threads}), options.quantize.threads}} {
    text_ = subject_.tokenize(options.text ? *options.text : kSampleText);
    constexpr int64_t kLeastTokens = 32;
    check(std::ssize(text_.tokens) >= kLeastTokens && options.tokens >= kLeastTokens,
          "calibration needs at least {} tokens, and does best with over 30,000; it has {}",
          kLeastTokens, std::min<int64_t>(std::ssize(text_.tokens), options.tokens));
  }

  void write(const std::filesystem::path& path) {
    QuantizeOptions quantize = options_.quantize;
    if (options_.size > 0) quantize.tensor_types = rules_for_size();
    const Checkpoint plain = convert_tensors(source_, options_.size > 0 ? "q8_0" : options_.type,
                                             quantize, options_.text.has_value());
    if (!options_.text) return plain.save(path, options_.writing);

    take_chunks(kChunkTokens, options_.tokens);
    LayerRounder rounder(subject_, plain);
    Checkpoint result = plain;
    for (CheckpointTensor& tensor : result.tensors) {
      if (rounder.improves(tensor.name))
        tensor.read = [&rounder, name = tensor.name] { return rounder.take(name); };
    }
    // In the order in which they are rounded, so that few wait in memory.
    std::ranges::stable_sort(result.tensors, {}, [&](const CheckpointTensor& tensor) {
      return comes_last(tensor.name) ? INT32_MAX : layer_named(tensor.name);
    });
    result.save(path, options_.writing);
  }

 private:
  bool comes_last(const std::string& name) const {
    using enum TensorRole;
    return name == weight_name(subject_.spec.tied ? Embedding : Head) ||
           name == weight_name(OutputStreamDown) || name == weight_name(OutputStreamUp);
  }

  void take_chunks(int64_t length, int64_t most) {
    subject_.take_chunks(text_, chunk_length_for(subject_.spec, length), most);
  }

  static std::string rule(const std::string& name, Format format) {
    return fmt::format("^{}$={}", name, format_info(format).name);
  }

  /// The user's own, and then one for every other matrix that does not stay as it is published.
  std::vector<std::string> rules_for_size() {
    const auto fixed = overridden_formats(source_, options_.quantize.tensor_types);
    const MixRules mix(source_, false);
    std::set<std::string> run, kept;
    for (const TensorSpec& tensor : tensor_table(subject_.spec))
      run.insert(weight_name(tensor.role, tensor.layer));
    std::map<std::string, Format> free;
    for (size_t i = 0; i < fixed.size(); ++i) {
      const CheckpointTensor& tensor = source_.tensors[i];
      if (!is_quantised(tensor)) continue;
      if (mix.published_format(Format::Q8_0, tensor)) {
        kept.insert(tensor.name);
      } else if (!fixed[i]) {
        free[tensor.name] = run.contains(tensor.name)
                                ? formats_for(tensor.shape.back()).front()
                                : fitted_format(Format::Q4_K, tensor.shape.back());
      }
    }
    const auto rules = [&] {
      std::vector<std::string> all = options_.quantize.tensor_types;
      for (const auto& [name, format] : free) all.push_back(rule(name, format));
      return all;
    };
    const uint64_t least =
        gguf_bytes(convert_tensors(source_, "q8_0", {.force = true, .tensor_types = rules()}));
    check(least <= options_.size, "the model does not fit in {}: it needs at least {} ({} bytes)",
          readable_size(options_.size), readable_size(least), least);

    const std::filesystem::path& imatrix = options_.quantize.imatrix;
    take_chunks(kSurveyChunkTokens, kSurveyTokens);
    const std::vector<Unit> units =
        measure_units(subject_, kept, imatrix.empty() ? Importance() : Importance(imatrix, source_),
                      options_.text.has_value(), options_.measuring);
    std::vector<std::vector<Option>> lists;
    for (const Unit& unit : units) {
      std::vector<Option>& list = lists.emplace_back();
      for (size_t f = 0; f < unit.formats.size(); ++f) {
        check(std::isfinite(unit.losses[f]), "the model's predictions are not finite");
        list.push_back({0, unit.losses[f]});
        for (const std::string& name : unit.names) {
          if (free.contains(name))
            list[f].bytes += bytes_of(name, unit.formats[f]) - bytes_of(name, unit.formats[0]);
        }
      }
    }
    const std::vector<size_t> chosen = cheapest_options(lists, options_.size - least);
    for (size_t i = 0; i < units.size(); ++i) {
      for (const std::string& name : units[i].names) {
        if (free.contains(name)) free[name] = units[i].formats[chosen[i]];
      }
    }
    return rules();
  }

  uint64_t bytes_of(const std::string& name, Format format) const {
    const auto bytes =
        static_cast<int64_t>(gguf::tensor_type(format).nbytes(source_.find(name)->shape));
    return round_up(bytes, gguf::alignment(source_.metadata));
  }

  const Checkpoint& source_;
  const CalibrateOptions& options_;
  Subject subject_;
  SubjectText text_;
};

}  // namespace
}  // namespace calibration

void write_calibrated(const Checkpoint& source, const std::filesystem::path& path,
                      const CalibrateOptions& options) {
  check(options.type.empty() != (options.size == 0), "give either a type or a size");
  check(options.size == 0 || !options.quantize.pure, "a size mixes formats, so it cannot be pure");
  if (options.size == 0 && !options.text)
    return quantize(source, options.type, options.quantize).save(path, options.writing);
  check(!options.text || options.quantize.imatrix.empty(),
        "give either a calibration text or an importance matrix, which the text makes needless");
  check(options.size > 0 || can_weigh_errors(main_format(options.type)),
        "calibration takes the K and IQ4 types, and q4_0 to q8_0, not {}", options.type);
  check_outputs({path});
  calibration::Writer(merge_adapters(source, options.quantize.threads), options).write(path);
}

uint64_t parse_size(std::string_view text) {
  const std::string lower = lower_case(text);
  std::smatch parts;
  check(lower.size() < 32 &&
            std::regex_match(lower, parts,
                             std::regex(R"( *(\d+)(?:\.(\d+))? *(?:([kmgt])(i?))?b? *)")),
        "a size must be a number of bytes, or like 4.5GB or 700MiB, not '{}'", text);
  const size_t power = parts[3].matched ? std::string_view(" kmgt").find(parts.str(3)) : 0;
  const double bytes = std::stod(parts.str(1) + parts.str(2)) *
                       std::pow(parts.length(4) > 0 ? 1024 : 1000, power) /
                       std::pow(10, parts.length(2));
  check(bytes >= 1 && bytes < 0x1p62, "a size must be from 1 byte to 4 EiB, not '{}'", text);
  return static_cast<uint64_t>(bytes);
}

}  // namespace packdot
