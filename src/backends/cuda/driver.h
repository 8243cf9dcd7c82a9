// Calls that only the driver has. They are looked up, not linked, so that the library still loads
// where there is no driver.
#pragma once

#include <cuda.h>

#include "backends/cuda/gpu.h"
#include "core/check.h"

namespace packdot::cuda {

template <class Function>
Function* find_in_driver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check_cuda(status, "looking into the driver");
  check(function != nullptr, "cuda: the driver is too old to have {}", name);
  return reinterpret_cast<Function*>(function);
}

#define PACKDOT_DRIVER_CALL(name) find_in_driver<decltype(name)>(#name)

}  // namespace packdot::cuda
