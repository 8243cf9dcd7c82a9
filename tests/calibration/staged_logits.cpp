// staged_logits MODEL LENGTH TOKEN...
// Prints the logits that calibration's stages give with the stored weights, for sequences of one
// length, end to end. test_calibrated_families.py holds them to those of transformers.
#include <fmt/ranges.h>

#include <cstdlib>

#include "calibration/stage.h"
#include "families/tensor_table.h"

int main(int argc, char** argv) {
  using namespace packdot;
  using namespace packdot::calibration;
  if (argc < 4) return EXIT_FAILURE;
  const Checkpoint model = Checkpoint::open(argv[1]);
  Subject subject = {model, model_spec(model), {Device::open("cpu", {1}), 1}, std::stoi(argv[2])};
  for (int i = 3; i < argc; ++i) subject.tokens.push_back(std::stoi(argv[i]));

  const PackedMatrix embedding = subject.read(weight_name(TensorRole::Embedding));
  Stream stream = subject.embed(embedding);
  for (const Part part : parts_of(subject.spec)) {
    Stage stage(subject, part);
    Weights stored = stage.weights();
    for (auto& [name, matrix] : stored) matrix = subject.read(name);
    stage.replace(stored);
    stage.run(stream);
  }
  const Floats logits = subject.logits(
      stream.residual, subject.spec.tied ? embedding : subject.read(weight_name(TensorRole::Head)));
  fmt::print("{}\n", fmt::join(logits.data(), logits.data() + logits.size(), " "));
}
