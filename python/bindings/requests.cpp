// What is asked of a language model or an engine.
#include "requests.h"

#include <nanobind/stl/map.h>

#include "packdot/engine.h"
#include "threads.h"

namespace packdot::python {

ChatOptions chat_options_of(const Json& chat) {
  ChatOptions options = read_chat_options(chat);
  if (const Json thinks = chat["enable_thinking"]) options.enable_thinking = thinks.as<bool>();
  return options;
}

void bind_requests(nb::module_& module) {
  nb::class_<AnswerChoices>(module, "AnswerChoices")
      .def(nb::init<>())
      .def_rw("temperature", &AnswerChoices::temperature)
      .def_rw("top_k", &AnswerChoices::top_k)
      .def_rw("top_p", &AnswerChoices::top_p)
      .def_rw("min_p", &AnswerChoices::min_p)
      .def_rw("seed", &AnswerChoices::seed)
      .def_rw("repetition_penalty", &AnswerChoices::repetition_penalty)
      .def_rw("presence_penalty", &AnswerChoices::presence_penalty)
      .def_rw("frequency_penalty", &AnswerChoices::frequency_penalty)
      .def_rw("penalty_window", &AnswerChoices::penalty_window)
      .def_rw("max_tokens", &AnswerChoices::max_tokens)
      .def_rw("stop", &AnswerChoices::stop)
      .def_rw("ignore_model", &AnswerChoices::ignore_model);

  nb::enum_<Pooling>(module, "Pooling")
      .value("NONE", Pooling::None)
      .value("LAST", Pooling::Last)
      .value("MEAN", Pooling::Mean);

  nb::class_<Request>(module, "Request")
      .def_static(
          "of_tokens",
          [](const Prompts& prompts, std::vector<Token> tokens, std::string_view format,
             const AnswerChoices& choices, bool continues) {
            auto [sampling, generation] = answer_options(prompts.sampling(), choices);
            generation.continues = continues;
            generation.constraint =
                prompts.grammars().compile(read_response_format(Json(format, "response_format")));
            return Request{{std::move(tokens), sampling, generation}};
          },
          WithoutGil())
      .def_static(
          "of_chat",
          [](const Prompts& prompts, std::string_view json, const AnswerChoices& choices) {
            const Json chat(json, "the chat");
            return Request{chat_question(prompts, read_messages(chat["messages"]),
                                         chat_options_of(chat), choices)};
          },
          WithoutGil())
      .def("restrict",
           [](Request& self, std::map<Token, float> biases, std::vector<Token> allowed,
              bool ignore_end) {
             self.sampling.logit_bias = std::move(biases);
             self.generation.allowed = std::move(allowed);
             self.generation.ignore_end = ignore_end;
           })
      .def_rw("adapter", &Request::adapter)
      .def_rw("logprobs", &Request::logprobs)
      .def_rw("score_from", &Request::score_from)
      .def_rw("pooling", &Request::pooling);
}

}  // namespace packdot::python
