/* Streams a model's answer to a question: answer MODEL.gguf QUESTION */
#include <packdot/packdot.h>
#include <stdio.h>
#include <stdlib.h>

static void check(packdot_status status) {
  if (status == PACKDOT_OK) return;
  fprintf(stderr, "%s\n", packdot_last_error());
  exit(1);
}

static bool print(const char* text, size_t bytes, void* file) {
  return fwrite(text, 1, bytes, file) == bytes && fflush(file) == 0;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: answer MODEL.gguf QUESTION\n", stderr);
    return 2;
  }
  packdot_checkpoint* checkpoint;
  packdot_tokenizer* tokenizer;
  packdot_device* device;
  packdot_model* model;
  packdot_sequence* sequence;
  check(packdot_checkpoint_open(argv[1], NULL, &checkpoint));
  check(packdot_tokenizer_new(checkpoint, &tokenizer));
  check(packdot_device_open("auto", NULL, &device));
  check(packdot_model_load(device, checkpoint, NULL, &model));
  check(packdot_sequence_new(model, NULL, &sequence));

  enum { kCapacity = 4096 };
  int32_t tokens[kCapacity];
  packdot_input prompt = {.sequence = sequence, .tokens = tokens};
  const packdot_message question = {"user", argv[2]};
  check(packdot_encode_chat(tokenizer, &question, 1, NULL, tokens, kCapacity, &prompt.count));

  const packdot_generate_options options = {
      .size = sizeof options, .on_text = print, .user = stdout, .max_tokens = 100};
  check(packdot_generate(model, tokenizer, prompt, &options, NULL));
  putchar('\n');

  packdot_sequence_free(sequence);
  packdot_model_free(model);
  packdot_device_free(device);
  packdot_tokenizer_free(tokenizer);
  packdot_checkpoint_free(checkpoint);
  return 0;
}
