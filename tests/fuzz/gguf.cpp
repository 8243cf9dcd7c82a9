// A GGUF file, and all that is made of one.
#include "fuzz/support.h"
#include "io/gguf_types.h"
#include "packdot/language_model.h"
#include "packdot/quantize.h"

using namespace packdot;
using namespace packdot::fuzz;

namespace {

void run_model(const Checkpoint& checkpoint) {
  static const Device kDevice = Device::open("cpu", {.threads = 1});
  LanguageModel model(checkpoint, kDevice, {.context = 8, .batch_tokens = 2});
  Sequence sequence = model.new_sequence();
  const Token tokens[] = {0, model.config().vocabulary - 1, 0};
  model.logits({{{&sequence, tokens}}});
}

void save_again(const Checkpoint& checkpoint) {
  if (gguf::alignment(checkpoint.metadata) > 4096) return;  // only to stay quick
  const std::filesystem::path path = folder() / "saved.gguf";
  const Checkpoint converted = quantize(checkpoint, "q4_k_m", {.threads = 1});
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    require(converted.find(tensor.name) != nullptr || tensor.name.ends_with("scale"),
            "only the scales that go into the weights are left out");
  }
  converted.save(path);
  bool whole = false;
  attempt([&] { whole = Checkpoint::open(path).tensors.size() == converted.tensors.size(); });
  require(whole, "a saved file opens");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attempt([&] {
    const Checkpoint checkpoint =
        Checkpoint::open(put("m-00001-of-00002.gguf", text_of(data, size)));
    read_all(checkpoint);
    attempt([&] { use_tokenizer(checkpoint.metadata, "<s>ab  12\xFF é"); });
    attempt([&] { run_model(checkpoint); });
    save_again(checkpoint);
  });
  return 0;
}
