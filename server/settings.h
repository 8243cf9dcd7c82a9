// Reading the fields that several endpoints share.
#pragma once

#include <initializer_list>
#include <vector>

#include "call.h"

namespace packdot::server {

bool is_set(const Json& flag);
/// Unknown fields are ignored, since clients add new ones all the time. These would change the
/// answer, so they are refused unless they are null, false, zero or empty.
void refuse_fields(const Json& body, std::initializer_list<std::string_view> keys);

/// All but the prompt and the constraint.
Request read_request(const Json& body, const Service& service, const Json& max_tokens,
                     const Json& stop);
void set_prompt(Request& request, std::vector<Token> prompt, const Service& service);
ChatPrompt prepare_chat(std::span<const ChatMessage> messages, ChatOptions options,
                        const Service& service);
void set_chat(Request& request, ChatPrompt prompt, const Service& service);

/// A string, a list of tokens, or a list of either.
std::vector<std::vector<Token>> read_prompts(const Json& given, const Service& service,
                                             const EncodeOptions& options);
/// Appends as many as the field `n` asks for, each with a seed of its own.
void add_choices(const Request& request, const Json& body, std::vector<Request>& requests);

/// The text of a string, or of a list of parts of these types, which newlines join.
std::string text_of_parts(const Json& content, std::initializer_list<std::string_view> types);

}  // namespace packdot::server
