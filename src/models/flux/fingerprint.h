// What stands for weights and contexts in the keys of the text cache.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "packdot/checkpoint.h"

namespace packdot::flux {

/// A fingerprint is a Digest. With `v1` it also has the DigestV1, so that one key, whatever else a
/// caller has put in it, finds an entry of either version.
std::string fingerprint_of(std::span<const std::byte> data, bool v1);
/// Reads the tensors, and covers their names, shapes, types and data.
std::string fingerprint_of(std::span<const CheckpointTensor> tensors, bool v1);

/// A key as one version has it: with only that version's digest of each fingerprint.
std::string key_in_version(std::string key, int version);

}  // namespace packdot::flux
