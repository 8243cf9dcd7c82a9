#include "commands.h"
#include "options.h"
#include "packdot/files.h"
#include "packdot/language_model.h"
#include "packdot/npy.h"

namespace packdot::cli {

void logits_command(Arguments& arguments) {
  ModelArguments source(arguments, ModelUse::Logits);
  std::vector<Token> tokens;
  std::string output;
  arguments.add("--tokens", &tokens, "Token ids, separated by commas").required();
  arguments.add("-o,--output", &output, "The .npy file to write: f32 [tokens, vocabulary]")
      .required();
  arguments.parse();
  check_outputs({output});

  const Device device = source.device.open();
  const Checkpoint checkpoint = source.open();
  check_outputs({output});
  LanguageModel model =
      source.load(checkpoint, device,
                  {.context = static_cast<int>(tokens.size()), .draft = {DraftSource::None}});
  Sequence sequence = model.new_sequence();
  write_npy(output, model.logits({{{&sequence, tokens, Predict::All}}}),
            {std::ssize(tokens), model.config().vocabulary});
}

}  // namespace packdot::cli
