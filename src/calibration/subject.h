// A model with the text that it runs on, and the two ends of that run, which the host computes.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "calibration/products.h"
#include "packdot/model_spec.h"
#include "packdot/token.h"

namespace packdot::calibration {

/// All that one part of a model hands on to later ones, with a row for each token. Copies share
/// what never changes once it is made.
struct Stream {
  Floats residual;
  std::shared_ptr<const Floats> layer_inputs;
  /// The keys and then the values of each layer whose cache another reads.
  std::map<int, std::shared_ptr<const Floats>> caches;
};

struct SubjectText {
  std::vector<Token> tokens;
  std::optional<Token> start;  ///< takes the first place in each chunk
};

struct Subject {
  Checkpoint checkpoint;
  ModelSpec spec;
  Products products;
  int64_t chunk_length;
  std::vector<Token> tokens;  ///< sequences of that length, end to end

  /// Refuses a model that cannot be run on a text.
  SubjectText tokenize(std::string_view text) const;
  /// Takes at most `most` tokens of a text, in chunks that are spread evenly over it.
  void take_chunks(const SubjectText& text, int64_t length, int64_t most);
  /// For a survey that has come to this stage, and whose streams grow in number as it goes.
  void report(const Progress& progress, int stage, int stages) const;
  void report_end(const Progress& progress) const;

  /// Of the table of layer inputs or of n-grams, which can outweigh all the rest, it gives only the
  /// rows that the tokens look up, in their order.
  PackedMatrix read(const std::string& name) const;
  /// The stream before the first Stage.
  Stream embed(const PackedMatrix& table) const;
  /// These two take the residual after the last.
  Floats head_input(Floats residual) const;
  Floats logits(Floats residual, const PackedMatrix& head) const;
};

/// `wanted`, or less for a model with a short context. Within an index's budget, the index leaves
/// nothing out, and need not run.
int64_t chunk_length_for(const ModelSpec& spec, int64_t wanted);

/// RMS norm of each row.
void normalize_rows(Floats& x, std::span<const float> gains, float eps, int threads);

}  // namespace packdot::calibration
