#include "packdot/device.h"

#include <algorithm>
#include <limits>

#include "core/check.h"
#include "core/extent.h"
#include "core/interrupt.h"
#include "core/memory.h"
#include "core/names.h"
#include "core/parallel.h"
#include "ops/op.h"
#include "ops/operands.h"
#include "runtime/allowance.h"
#include "runtime/backends.h"
#include "runtime/matrices.h"

namespace packdot {
namespace {

/// Owns what a back end's replay refers to, and runs the ops itself if the back end offers none.
class Recording final : public Replay {
 public:
  Recording(std::shared_ptr<Backend> backend, std::vector<Op> ops, Buffer workspace)
      : backend_(std::move(backend)),
        ops_(std::move(ops)),
        workspace_(std::move(workspace)),
        prepared_(ops_.empty() ? nullptr : backend_->prepare(ops_, workspace_)) {}

  void run() override {
    backend_->check_not_inherited();
    if (prepared_) {
      prepared_->run();
    } else if (!ops_.empty()) {
      backend_->run(ops_, {.workspace = workspace_});
    }
  }

 private:
  std::shared_ptr<Backend> backend_;
  std::vector<Op> ops_;
  Buffer workspace_;
  std::unique_ptr<Replay> prepared_;
};

/// Checks ops, and turns them into those that the back end has to run.
std::vector<Op> lowered(const Backend& backend, std::span<const Op> ops) {
  std::vector<Op> result;
  result.reserve(ops.size());
  for (const Op& op : ops) {
    check_op(op, backend);
    if (rows_of(op) == 0) continue;
    Op rest = op;
    if (auto* attention = std::get_if<Attention>(&rest);
        attention != nullptr && attention->step &&
        (values_are_keys(attention->cache) || !backend.fuses_step(*attention))) {
      std::ranges::copy(ops_of(*attention->step), std::back_inserter(result));
      attention->step.reset();
    } else if (auto* experts = std::get_if<Experts>(&rest);
               experts != nullptr && experts->route && !backend.fuses_route(*experts)) {
      result.emplace_back(*experts->route);
      experts->route.reset();
    } else if (auto* append = std::get_if<KvAppend>(&rest);
               append != nullptr && append->rope && !backend.fuses_rope()) {
      result.emplace_back(*append->rope);
      append->rope.reset();
    }
    result.push_back(std::move(rest));
  }
  return result;
}

size_t workspace_for(const Backend& backend, std::span<const Op> ops) {
  size_t needed = 0;
  for (const Op& op : ops) needed = std::max(needed, backend.workspace_bytes(op));
  return needed;
}

void check_workspace(std::string_view call, const Tensor& workspace, size_t needed) {
  check(workspace.type == DType::U8 && workspace.rows == 1 &&
            workspace.cols >= static_cast<int64_t>(needed),
        "{}: the workspace must be u8 [1, at least {}], not {} [{}, {}]", call, needed,
        name_of(workspace.type), workspace.rows, workspace.cols);
  const uintptr_t start = reinterpret_cast<uintptr_t>(workspace.memory) + workspace.offset;
  check(start % kAlignment == 0, "{}: the workspace at {:#x} is not aligned to {} bytes", call,
        start, kAlignment);
}

size_t bytes_for(std::string_view call, DType type, int64_t rows, int64_t cols) {
  constexpr int64_t kMaxElements = std::numeric_limits<int64_t>::max() / 8;
  check(rows >= 0 && cols >= 0 && (rows == 0 || cols <= kMaxElements / rows),
        "{}: [{}, {}] is not a possible shape", call, rows, cols);
  // An empty tensor still gets an address, so that it does not read as absent.
  return std::max<int64_t>(rows * cols * size_of(type), 1);
}

Buffer buffer_of(std::shared_ptr<void> memory, DType type, int64_t rows, int64_t cols) {
  const Tensor tensor{memory.get(), type, rows, cols};
  return {std::move(memory), tensor};
}

void check_copy(std::string_view call, const Tensor& tensor, size_t host_bytes) {
  check(tensor || host_bytes == 0, "{}: the tensor is missing", call);
  check(is_contiguous(tensor),
        "{}: the tensor must be contiguous, but has {} columns and stride {}", call, tensor.cols,
        tensor.stride);
  const auto bytes = static_cast<size_t>(tensor.rows) * tensor.cols * size_of(tensor.type);
  check(bytes == host_bytes, "{}: the tensor has {} bytes, not {}", call, bytes, host_bytes);
}

}  // namespace

void Program::run() const {
  check(replay_ != nullptr, "run: the program was never recorded");
  poll_interrupt();
  replay_->run();
}

struct Device::State {
  std::shared_ptr<Backend> backend;
  DeviceOptions options;
  std::optional<Allowance> allowance;
  Buffer lent_workspace;
  std::vector<Device> joined;
  /// As they were given, if "auto" has led to the CPU.
  std::optional<DeviceOptions> of_auto;

  template <class Make>
  auto counted(uint64_t bytes, Make make) const {
    return allowance ? allowance->spend(bytes, make) : make();
  }

  Backend& live() const {
    backend->check_not_inherited();
    return *backend;
  }
};

Device Device::open(std::string_view name, const DeviceOptions& options) {
  if (const size_t plus = name.rfind('+'); plus != std::string_view::npos) {
    const Device first = open(name.substr(0, plus), options);
    first.state_->joined.push_back(open(name.substr(plus + 1), options));
    return first;
  }
  if (const int threads = thread_count(options.threads); threads < options.threads) {
    warn("using {} threads, one for each core, not {}", threads, options.threads);
  }
  auto state = std::make_shared<State>(State{open_backend(name, options), options});
  if (state->backend->kind() == DeviceKind::Host) {
    if (lower_case(name) == "auto") state->of_auto = options;
    if (options.gpu_memory > 0 && !(state->of_auto && prefers_webgpu()))
      warn("a budget of GPU memory does nothing on {}", state->backend->info().name);
    state->options.gpu_memory = 0;
  }
  if (state->options.gpu_memory > 0) state->allowance.emplace(options.gpu_memory);
  return Device(std::move(state));
}

DeviceInfo Device::info() const {
  DeviceInfo all = state_->backend->info();
  for (const Device& other : state_->joined) {
    all.name += fmt::format("+{}", other.info().name);
    all.description += fmt::format("; {}", other.info().description);
  }
  return all;
}

std::vector<Device> Device::members() const {
  std::vector<Device> all = {*this};
  all.insert(all.end(), state_->joined.begin(), state_->joined.end());
  return all;
}

std::optional<Device> Device::for_models() const {
  if (!state_->of_auto || !state_->joined.empty() || !prefers_webgpu()) return std::nullopt;
  return open("webgpu", *state_->of_auto);
}

DeviceKind Device::kind() const { return state_->backend->kind(); }

const DeviceOptions& Device::options() const { return state_->options; }

bool Device::uses_handles() const { return state_->backend->uses_handles(); }

std::optional<uint64_t> Device::free_memory() const {
  const std::optional<uint64_t> free = state_->live().free_memory();
  if (!state_->allowance) return free;
  return std::min(free.value_or(UINT64_MAX), state_->allowance->left());
}

Buffer Device::allocate(DType type, int64_t rows, int64_t cols) const {
  const size_t bytes = bytes_for("allocate", type, rows, cols);
  return buffer_of(state_->counted(bytes, [&] { return state_->live().allocate(bytes); }), type,
                   rows, cols);
}

Buffer Device::reserve(DType type, int64_t rows, int64_t cols) const {
  const size_t bytes = bytes_for("reserve", type, rows, cols);
  return buffer_of(state_->counted(bytes, [&] { return state_->live().reserve(bytes); }), type,
                   rows, cols);
}

void Device::commit(const Tensor& view) const { commit_all({&view, 1}); }

void Device::commit_all(std::span<const Tensor> views) const {
  std::vector<Tensor> rows;
  for (const Tensor& view : views) {
    const int64_t bytes = view ? extent_of(view) : 0;
    if (bytes > 0) rows.push_back({view.memory, DType::U8, 1, bytes, bytes, view.offset});
  }
  state_->live().commit(rows);
}

void Device::upload(const Tensor& to, std::span<const std::byte> from, void* stream) const {
  check_copy("upload", to, from.size());
  if (!from.empty()) state_->live().upload(to, from, stream);
}

void Device::download(const Tensor& from, std::span<std::byte> to) const {
  check_copy("download", from, to.size());
  if (to.empty()) return synchronize();
  state_->live().download(from, to);
}

QueuedDownload Device::queue_download(const Tensor& from) const {
  const auto bytes = static_cast<size_t>(from.rows) * from.cols * size_of(from.type);
  check_copy("queue_download", from, bytes);
  if (bytes == 0) return [] { return std::span<const std::byte>(); };
  return state_->live().queue_download(from, bytes);
}

bool Device::queues_downloads() const { return state_->backend->queues_downloads(); }

void Device::copy(const Tensor& to, const Tensor& from, void* stream) const {
  const auto bytes = static_cast<size_t>(from.rows) * from.cols * size_of(from.type);
  check_copy("copy", from, bytes);
  check_copy("copy", to, bytes);
  if (bytes > 0) state_->live().copy(to, from, bytes, stream);
}

void Device::synchronize() const {
  state_->live().synchronize();
  for (const Device& other : state_->joined) other.synchronize();
}

Matrix Device::load(const PackedMatrix& weights) const { return load({&weights, 1}); }

Matrix Device::load(std::span<const PackedMatrix> parts) const { return load(parts, {}); }

Matrix Device::load(std::span<const PackedMatrix> parts, const LoadOptions& options) const {
  state_->backend->check_not_inherited();
  // Only the back end knows how large they become.
  const auto loaded = std::make_shared<Matrix>(load_matrix(state_->backend, parts, options));
  return Matrix(state_->counted(loaded->nbytes(), [&] {
    return std::shared_ptr<const MatrixData>(loaded, &loaded->data());
  }));
}

bool Device::holds(const Matrix& matrix) const {
  return matrix && matrix.data().backend == state_->backend;
}

std::vector<PackedMatrix> Device::unload(const Matrix& matrix) const {
  return unload_matrix(state_->live(), matrix, state_->options.threads);
}

Matrix Device::adopt(const PackedMatrix& like, const Tensor& memory) const {
  return adopt_matrix(state_->backend, like, memory);
}

Matrix Device::stream(const Matrix& on_cpu, const Tensor& room) const {
  state_->backend->check_not_inherited();
  return stream_matrix(state_->backend, on_cpu, room);
}

size_t Device::workspace_bytes(const Op& op) const {
  return workspace_for(state_->live(), lowered(state_->live(), {&op, 1}));
}

std::string Device::describe(const Op& op) const {
  std::string text;
  for (const Op& each : lowered(state_->live(), {&op, 1})) {
    text += (text.empty() ? "" : " + ") + state_->live().describe(each);
  }
  return text.empty() ? "nothing to do" : text;
}

void Device::run(const Op& op, const Launch& launch) const {
  const std::vector<Op> ops = lowered(state_->live(), {&op, 1});
  if (ops.empty()) return;
  const size_t needed = workspace_for(state_->live(), ops);
  Launch complete = launch;
  if (launch.workspace) {
    check_workspace(name_of(op), launch.workspace, needed);
  } else if (needed > 0) {
    Buffer& lent = state_->lent_workspace;
    if (lent.tensor().cols < static_cast<int64_t>(needed)) {
      synchronize();  // queued ops may still be using the old one
      lent = {};
      lent = allocate(DType::U8, 1, static_cast<int64_t>(needed));
    }
    complete.workspace = lent;
  }
  state_->live().run(ops, complete);
}

Program Device::record(std::vector<Op> ops, const Tensor& workspace) const {
  ops = lowered(state_->live(), ops);
  const size_t needed = workspace_for(state_->live(), ops);
  if (workspace) check_workspace("record", workspace, needed);
  Buffer held =
      workspace ? Buffer(nullptr, workspace) : allocate(DType::U8, 1, static_cast<int64_t>(needed));
  return Program(std::make_shared<Recording>(state_->backend, std::move(ops), std::move(held)));
}

int64_t Device::batch_bucket(int64_t rows) const {
  check(rows >= 0, "batch_bucket: {} rows are not possible", rows);
  return rows == 0 ? 0 : state_->live().batch_bucket(rows);
}

}  // namespace packdot
