#include "formats/vector_file.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "core/floats.h"
#include "io/safetensors.h"

namespace packdot {

VectorFile::VectorFile(const std::filesystem::path& path) : name_(path.filename().string()) {
  for (const StoredTensor& tensor : read_safetensors(path)) {
    tensors_[tensor.name] = tensor;
    contents_[tensor.name] = tensor.data.read();
  }
  const MappedFile file(path);
  const auto header = file.bytes().subspan(8, load_unaligned<uint64_t>(file.bytes().data()));
  nlohmann::json::parse(as_text(header)).at("__metadata__").get_to(metadata_);
}

std::vector<VectorFile> VectorFile::all(std::string_view folder, Types known, Types wanted) {
  const char* chosen = std::getenv("PACKDOT_VECTORS");
  const auto root =
      std::filesystem::path(chosen != nullptr ? chosen : PACKDOT_DEFAULT_VECTORS) / folder;
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file() || entry.file_size() <= 8) continue;
    const MappedFile file(entry);
    if (file.bytes()[7] == std::byte{0} && file.bytes()[8] == std::byte{'{'}) paths.insert(entry);
  }
  check(!paths.empty(), "there are no vectors in {}", root.string());
  std::vector<VectorFile> files;
  for (const std::filesystem::path& path : paths) {
    VectorFile file(path);
    const std::string type = file.metadata_.at("type");
    check(std::ranges::count(known, type) > 0, "{} has the unknown type {}", path.string(), type);
    if (std::ranges::count(wanted, type) > 0) files.push_back(std::move(file));
  }
  return files;
}

nlohmann::json VectorFile::json(const std::string& key) const {
  return nlohmann::json::parse(metadata_.at(key));
}

std::vector<float> VectorFile::floats(const std::string& name) const {
  const StoredTensor& tensor = tensors_.at(name);
  check(tensor.type == "f16" || tensor.type == "f32", "{} is {}", name, tensor.type);
  return floats_of(bytes(name), tensor.type == "f16" ? DType::F16 : DType::F32);
}

std::vector<float> floats_of(std::span<const std::byte> bytes, DType type) {
  std::vector<float> values(bytes.size() / size_of(type));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float(bytes.data(), type, i);
  return values;
}

}  // namespace packdot
