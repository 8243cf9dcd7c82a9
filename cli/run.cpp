#include "commands.h"
#include "conversation.h"
#include "text_file.h"

namespace packdot::cli {

void run_command(Arguments& arguments) {
  std::string prompt;
  std::string file;
  bool raw = false;
  arguments.add("-p,--prompt", &prompt, "The prompt");
  arguments.add("-f,--file", &file, "A file that holds the prompt; -: standard input");
  arguments.add("--raw", &raw, "Continue the prompt as it is, without the chat template");
  AnswerArguments settings(arguments);
  settings.parse(arguments);
  if (arguments.given(&prompt) == arguments.given(&file)) {
    throw UsageError("give the prompt with either -p or -f");
  }
  if (raw && (!settings.opening.empty() || !settings.chat.file.empty() || settings.chat.no_think)) {
    throw UsageError("--raw skips the template: drop --system, --chat-template and --no-think");
  }
  if (arguments.given(&file)) prompt = read_text_file(file);

  const Checkpoint checkpoint = settings.model.open();
  const Tokenizer tokenizer(checkpoint.metadata);
  std::vector<Token> tokens;
  if (raw) {
    tokens = tokenizer.encode(prompt, {.start = true, .control = true});
  } else {
    std::vector<ChatMessage> messages = settings.opening;
    messages.push_back({"user", prompt});
    tokens = settings.chat.open(checkpoint.metadata, tokenizer)
                 .encode(messages, settings.chat.options());
  }
  Answerer answerer(settings, checkpoint, tokenizer);
  answerer.summarise(answerer.answer(tokens, {.continues = raw}));
}

}  // namespace packdot::cli
