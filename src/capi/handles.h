// The handles that several parts of the C API use.
#pragma once

#include <string>

#include "capi/boundary.h"
#include "packdot/checkpoint.h"
#include "packdot/generate.h"
#include "packdot/kv_options.h"

struct packdot_packed {
  packdot::PackedMatrix value;
};

struct packdot_checkpoint {
  packdot::Checkpoint value;
};

struct packdot_device {
  packdot::Device value;
  std::string name = value.info().name;
};

struct packdot_matrix {
  packdot::Matrix value;
};

namespace packdot::capi {

std::vector<Adapter> adapters_of(const packdot_lora* loras, size_t count, const Checkpoint& base);
AnswerChoices choices_of(const packdot_generate_options& given);
DraftOptions draft_options_of(const packdot_draft_options* given);
KvOptions kv_options_of(const packdot_kv_options* given);

}  // namespace packdot::capi
