#include "commands.h"
#include "conversation.h"
#include "packdot/hub.h"
#include "terminal.h"
#include "text_file.h"

namespace packdot::cli {
namespace {

void write_ids(const std::vector<Token>& tokens) {
  std::string line;
  for (const Token token : tokens)
    line.append(line.empty() ? "" : " ").append(std::to_string(token));
  write_text(line + '\n');
}

}  // namespace

void tokenize_command(Arguments& arguments) {
  std::string model;
  std::string other_tokenizer;
  bool no_control = false;
  bool chat = false;
  bool render = false;
  bool no_generation_prompt = false;
  add_model(arguments, model);
  add_tokenizer(arguments, other_tokenizer);
  TextArguments input(arguments, "text");
  arguments.add("--no-control", &no_control, "Treat spellings such as <|im_end|> as plain text");
  arguments.add("--chat", &chat,
                "The text is JSON messages, or a chat request: give the prompt's ids");
  arguments.add("--render", &render, "Like --chat, but print the prompt as text");
  arguments.add("--no-generation-prompt", &no_generation_prompt,
                "Do not open the assistant's turn");
  TemplateArguments chat_template(arguments);
  arguments.parse();
  const std::string text = input.read(kMostCorpusBytes);
  if (chat || render) {
    arguments.warn_of({&no_control}, "on messages");
  } else {
    arguments.warn_of({&no_generation_prompt, &chat_template.file, &chat_template.no_think},
                      "without --chat or --render");
  }

  const auto locate = [](const std::string& name) {
    return locate_metadata(name, show_progress("downloading"));
  };
  const Metadata metadata = Checkpoint::open_metadata(
      locate(model), other_tokenizer.empty() ? "" : locate(other_tokenizer));
  const Tokenizer tokenizer(metadata);
  input.warn_of_unread_input();
  if (!chat && !render) {
    write_ids(tokenizer.encode(text, {.control = !no_control}));
    return;
  }
  const std::string source = input.file.empty() ? "the prompt" : input.file;
  const Json given(text, source);
  const bool request = given.is(Json::Kind::Object) && given["messages"];
  const auto messages = request ? read_messages(given["messages"]) : parse_messages(text, source);
  const ChatTemplate opened = chat_template.open(metadata, tokenizer);
  ChatOptions options = request ? read_chat_options(given) : ChatOptions();
  if (chat_template.no_think) options.enable_thinking = false;
  if (no_generation_prompt) options.add_generation_prompt = false;
  if (render) {
    write_text(opened.render(messages, options));
  } else {
    write_ids(opened.encode(messages, options));
  }
}

}  // namespace packdot::cli
