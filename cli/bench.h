// What the benchmarks share. Each is defined in bench_NAME.cpp.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "arguments.h"
#include "packdot/device.h"

namespace packdot::cli {

void bench_model_command(Arguments& arguments);
void bench_linear_command(Arguments& arguments);
void bench_attention_command(Arguments& arguments);
void bench_indexer_command(Arguments& arguments);
void bench_sparse_command(Arguments& arguments);
void bench_image_command(Arguments& arguments);
void bench_memory_command(Arguments& arguments);

double seconds_of(const std::function<void()>& work);
double seconds_of_runs(const Device& device, const Program& program, int runs);

/// The median of `repetitions` calls.
double median_of(int repetitions, const std::function<double()>& measure);

/// The median of `repetitions` samples.
double seconds_per_run(const Device& device, const Program& program, int repetitions);

bool runs_on_host(const Device& device);
/// Operands of this size, read in turn, always come from memory.
int64_t rotation_bytes(const Device& device);
Buffer random_activations(const Device& device, DType type, int64_t rows, int64_t cols);
Buffer upload_indices(const Device& device, const std::vector<int32_t>& values, int64_t rows = 1);

struct Field {
  std::string key;      ///< in JSON
  std::string heading;  ///< in the table; if it is empty, only JSON has the field
  std::variant<std::string, int64_t, double> value;
};

/// Prints results as they come: the rows of a table, or with --json an object a line.
class Results {
 public:
  explicit Results(Arguments& arguments);
  Results(const Results&) = delete;
  Results& operator=(const Results&) = delete;

  void print(const std::vector<Field>& fields);

 private:
  bool json_ = false;
  bool started_ = false;
};

}  // namespace packdot::cli
