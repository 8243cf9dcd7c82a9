// A function for each way in which folders store a matrix. None changes a weight.
#pragma once

#include "io/quantized/module.h"

namespace packdot::quantized {

CheckpointTensor read_gptq(Module& module, const Settings& settings);
CheckpointTensor read_awq(Module& module, const Settings& settings);
/// compressed-tensors' integers: several to a word, or one to a byte.
CheckpointTensor read_packed_integers(Module& module, const Settings& settings);
CheckpointTensor read_int8(Module& module, const Settings& settings);
CheckpointTensor read_mlx(Module& module, const Settings& settings);

CheckpointTensor read_fp8(Module& module, const Settings& settings);
CheckpointTensor read_nvfp4(Module& module, const Settings& settings);
/// The experts of gpt-oss.
CheckpointTensor read_mxfp4(Module& module, const Settings& settings);

}  // namespace packdot::quantized
