// Device's calls that move weights to a back end and back.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace packdot {

Matrix load_matrix(const std::shared_ptr<Backend>& backend, std::span<const PackedMatrix> parts,
                   const LoadOptions& options);
std::vector<PackedMatrix> unload_matrix(Backend& backend, const Matrix& matrix, int threads);
Matrix adopt_matrix(const std::shared_ptr<Backend>& backend, const PackedMatrix& like,
                    const Tensor& memory);
Matrix stream_matrix(const std::shared_ptr<Backend>& backend, const Matrix& on_cpu,
                     const Tensor& room);

}  // namespace packdot
