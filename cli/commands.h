// Each command is defined in the file of its name.
#pragma once

#include "arguments.h"

namespace packdot::cli {

void run_command(Arguments& arguments);
void chat_command(Arguments& arguments);
void serve_command(Arguments& arguments);
void quantize_command(Arguments& arguments);
void kv_policy_command(Arguments& arguments);
void inspect_command(Arguments& arguments);
void tokenize_command(Arguments& arguments);
void logits_command(Arguments& arguments);
void eval_command(Arguments& arguments);
void image_command(Arguments& arguments);
void devices_command(Arguments& arguments);
void check_command(Arguments& arguments);
void bench_command(Arguments& arguments);
void synthesize_command(Arguments& arguments);

inline constexpr Command kCommands[] = {
    {"run", "Answer a prompt", run_command},
    {"chat", "Hold a conversation", chat_command},
    {"serve", "Answer clients of OpenAI's and Anthropic's APIs", serve_command},
    {"quantize", "Write a model as a GGUF file of another type", quantize_command},
    {"kv-policy", "Find the formats that lose least for a size of the KV cache", kv_policy_command},
    {"inspect", "List a model's metadata and tensors", inspect_command},
    {"tokenize", "Print the token ids of a text or a chat", tokenize_command},
    {"logits", "Write the logits of some token ids to a .npy file", logits_command},
    {"eval", "Measure perplexity on a text, or the distance from another model", eval_command},
    {"image", "Make or edit a picture", image_command},
    {"devices", "List the back ends, devices and SIMD targets", devices_command},
    {"check", "Test and time this machine's devices, for a report", check_command},
    {"bench", "Measure speed", bench_command},
    {"synthesize", "Write a model with random weights, for benchmarks", synthesize_command},
};

}  // namespace packdot::cli
