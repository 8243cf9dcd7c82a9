#include "commands.h"
#include "conversation.h"
#include "text_file.h"

namespace packdot::cli {

void run_command(Arguments& arguments) {
  bool raw = false;
  TextArguments input(arguments, "prompt");
  arguments.add("--raw", &raw, "Continue the prompt as it is, without the chat template");
  AnswerArguments settings(arguments);
  settings.parse(arguments);
  if (raw && (!settings.opening.empty() || !settings.chat.file.empty() || settings.chat.no_think)) {
    throw UsageError("--raw skips the template: drop --system, --chat-template and --no-think");
  }
  const std::string prompt = input.read(kMostPromptBytes);

  const Checkpoint checkpoint = settings.model.open();
  const Tokenizer tokenizer = tokenizer_of(checkpoint);
  std::vector<Token> tokens;
  if (raw) {
    tokens = tokenizer.encode(prompt, {.start = true, .control = true, .end = true});
  } else {
    std::vector<ChatMessage> messages = settings.opening;
    messages.push_back({"user", prompt});
    tokens = settings.chat.open(checkpoint.metadata, tokenizer)
                 .encode(messages, settings.chat.options());
  }
  Answerer answerer(settings, checkpoint, tokenizer);
  answerer.summarise(answerer.answer(tokens, {.continues = raw}));
  input.warn_of_unread_input();
}

}  // namespace packdot::cli
