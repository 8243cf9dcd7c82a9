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
  if (raw && (!settings.opening.empty() || !settings.chat.file.empty() || settings.chat.no_think ||
              !settings.chat.effort.empty())) {
    throw UsageError(
        "--raw skips the template: drop --system, --chat-template, --no-think and "
        "--reasoning-effort");
  }
  const std::string prompt = input.read(kMostPromptBytes);

  const Checkpoint checkpoint = settings.model.open();
  const Tokenizer tokenizer = tokenizer_of(checkpoint);
  ChatPrompt asked;
  if (raw) {
    asked.tokens = tokenizer.encode(prompt, {.start = true, .control = true, .end = true});
  } else {
    std::vector<ChatMessage> messages = settings.opening;
    messages.push_back({"user", prompt});
    asked = settings.chat.prompt(settings.chat.open(checkpoint.metadata, tokenizer), messages);
  }
  Answerer answerer(settings, checkpoint, tokenizer);
  answerer.summarise(answerer.answer(asked.tokens, {.continues = raw, .format = asked.format}));
  input.warn_of_unread_input();
}

}  // namespace packdot::cli
