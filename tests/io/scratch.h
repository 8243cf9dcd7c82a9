#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "io/input_file.h"
#include "io/output_file.h"

namespace packdot {

/// A test with an empty folder of its own.
class ScratchTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "/packdot é XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path write(const std::string& name, std::string_view bytes) const {
    OutputFile file(folder_ / name);
    file.write(std::as_bytes(std::span(bytes)));
    file.commit();
    return folder_ / name;
  }

  std::string read(const std::string& name) const {
    return std::string(as_text(MappedFile(folder_ / name).bytes()));
  }

  int64_t file_count() const {
    return std::distance(std::filesystem::directory_iterator(folder_), {});
  }

  std::filesystem::path folder_;
};

}  // namespace packdot
