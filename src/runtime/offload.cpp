#include "runtime/offload.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "core/extent.h"
#include "core/math.h"
#include "core/memory.h"
#include "ops/backend.h"
#include "ops/operands.h"

namespace packdot {
namespace {

/// For each matrix or expert. With about this many, 16 cores with AVX-512 take as long to multiply
/// 4-bit weights as PCIe 5 to carry them. A desktop has less of both.
constexpr int64_t kLeastStreamedTokens = 12;

/// The tensors of an op that the host can take. Some may be absent.
struct Roles {
  std::vector<Tensor*> inputs;
  std::vector<Tensor*> constants;
  Tensor* output;
};

Roles roles_of(Op& op) {
  if (auto* own = std::get_if<Linear>(&op)) {
    return {{&own->x, &own->residual, &own->gate, &own->modulation.shift, &own->modulation.scale},
            {&own->norm.weight, &own->bias, &own->signs},
            &own->y};
  }
  if (auto* own = std::get_if<Experts>(&op)) {
    return {{&own->x, &own->experts, &own->shares, &own->residual},
            {&own->norm.weight, &own->gate_up_bias, &own->down_bias},
            &own->y};
  }
  auto& own = std::get<Embed>(op);
  return {{&own.ids}, {&own.signs}, &own.y};
}

/// From its first element to its last, with the gaps between its rows.
Tensor bytes_of(const Tensor& tensor) {
  const int64_t bytes = extent_of(tensor);
  return {tensor.memory, DType::U8, 1, bytes, bytes, tensor.offset};
}

/// Adds a run of bytes, unless one in the list holds it all.
bool add_run(std::vector<Tensor>& runs, const Tensor& run) {
  const bool held = std::ranges::any_of(runs, [&](const Tensor& other) {
    return other.memory == run.memory && other.offset <= run.offset &&
           run.offset + run.cols <= other.offset + other.cols;
  });
  if (!held) runs.push_back(run);
  return !held;
}

/// Leaves a buffer that is large enough as it is.
void make_room(const Device& host, Buffer& buffer, int64_t bytes) {
  if (buffer.tensor() && buffer.tensor().cols >= bytes) return;
  buffer = host.allocate(DType::U8, 1, static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes)));
}

}  // namespace

/// A stage of the device's has only a program.
struct Offload::Stage {
  struct Transfer {
    Tensor on_device;
    std::span<std::byte> on_host;
  };

  Program program;
  std::vector<Transfer> downloads;
  std::vector<Transfer> uploads;
  std::vector<Buffer> held;
};

class Offload::Stages final : public Replay {
 public:
  Stages(Device device, std::vector<Stage> stages)
      : device_(std::move(device)), stages_(std::move(stages)) {}

  void run() override {
    for (const Stage& stage : stages_) {
      download(stage.downloads);
      stage.program.run();
      for (const auto& [on_device, on_host] : stage.uploads) device_.upload(on_device, on_host);
    }
  }

 private:
  /// All are queued before any is waited for.
  void download(std::span<const Stage::Transfer> transfers) const {
    std::vector<QueuedDownload> queued;
    for (const Stage::Transfer& each : transfers)
      queued.push_back(device_.queue_download(each.on_device));
    for (size_t i = 0; i < queued.size(); ++i)
      std::ranges::copy(queued[i](), transfers[i].on_host.begin());
  }

  Device device_;
  std::vector<Stage> stages_;
};

bool Offload::on_host(const Op& op) const {
  if (const auto* linear = std::get_if<Linear>(&op)) return host_.holds(linear->weights);
  if (const auto* experts = std::get_if<Experts>(&op)) return host_.holds(experts->down);
  const auto* embed = std::get_if<Embed>(&op);
  return embed != nullptr && host_.holds(embed->table);
}

void Offload::stream(std::initializer_list<Matrix*> matrices) {
  Tensor room = room_;
  for (const Matrix* matrix : matrices) {
    if (!room || room.cols <= 0) return;
    const auto [streamed, added] = streamed_.try_emplace(&matrix->data());
    if (added) streamed->second = device_.stream(*matrix, room);
    if (!streamed->second) return;
    // Each of up to two segments is aligned.
    const int64_t taken = std::min(
        round_up(static_cast<int64_t>(streamed->second.nbytes()), kAlignment) + int64_t{kAlignment},
        room.cols);
    room = room.slice_cols(taken, room.cols - taken);
  }
  for (Matrix* matrix : matrices) *matrix = streamed_.at(&matrix->data());
}

std::vector<Op> Offload::assigned(std::span<const Op> ops) {
  std::vector<Op> all;
  for (Op op : ops) {
    const bool hosted = on_host(op);
    if (auto* own = std::get_if<Linear>(&op); hosted && own != nullptr) {
      if (own->x.rows >= kLeastStreamedTokens) stream({&own->weights});
    } else if (auto* experts = std::get_if<Experts>(&op); hosted && experts != nullptr) {
      if (experts->route) all.emplace_back(*std::exchange(experts->route, std::nullopt));
      if (experts->x.rows * experts->experts.cols >= kLeastStreamedTokens * experts->down.experts())
        stream({&experts->gate_up, &experts->down});
    }
    all.push_back(std::move(op));
  }
  return all;
}

std::vector<Op> Offload::device_ops(std::span<const Op> ops) {
  std::vector<Op> own = assigned(ops);
  std::erase_if(own, [&](const Op& op) { return on_host(op); });
  return own;
}

Program Offload::record(std::span<const Op> ops, const Tensor& workspace) {
  const std::vector<Op> all = assigned(ops);
  std::vector<Stage> stages;
  for (auto first = all.begin(); first != all.end();) {
    const bool hosted = on_host(*first);
    const auto end =
        std::find_if(first, all.end(), [&](const Op& op) { return on_host(op) != hosted; });
    stages.push_back(hosted ? host_stage({first, end})
                            : Stage{device_.record({first, end}, workspace)});
    first = end;
  }
  return Program(std::make_shared<Stages>(device_, std::move(stages)));
}

Offload::Stage Offload::host_stage(std::vector<Op> ops) {
  std::vector<Tensor> present, fetched, written;
  std::vector<Tensor*> mirrored;
  for (Op& op : ops) {
    const auto [inputs, constants, output] = roles_of(op);
    for (Tensor* input : inputs) {
      if (!*input) continue;
      if (add_run(present, bytes_of(*input))) fetched.push_back(present.back());
      mirrored.push_back(input);
    }
    // The gaps between its rows go back with them.
    if (add_run(present, bytes_of(*output)) && !is_contiguous(*output))
      fetched.push_back(present.back());
    add_run(written, bytes_of(*output));
    mirrored.push_back(output);
    for (Tensor* constant : constants) {
      if (*constant) *constant = constant_copy(*constant);
    }
  }

  Stage stage;
  for (const Tensor& run : present) make_room(host_, mirrors_[run.memory], run.offset + run.cols);
  for (const Tensor& run : present) stage.held.push_back(mirrors_[run.memory]);
  const auto transfer = [&](const Tensor& run) {
    return Stage::Transfer{
        run, {mirrors_[run.memory].tensor().row(0) + run.offset, static_cast<size_t>(run.cols)}};
  };
  std::ranges::transform(fetched, std::back_inserter(stage.downloads), transfer);
  std::ranges::transform(written, std::back_inserter(stage.uploads), transfer);
  for (Tensor* tensor : mirrored) tensor->memory = mirrors_[tensor->memory].tensor().memory;
  for (const Op& op : ops)
    make_room(host_, workspace_, static_cast<int64_t>(host_.workspace_bytes(op)));
  stage.held.push_back(workspace_);
  stage.program = host_.record(std::move(ops), workspace_);
  return stage;
}

Tensor Offload::constant_copy(const Tensor& tensor) {
  const Tensor run = bytes_of(tensor);
  Buffer& copy = constants_[{run.memory, run.offset, run.cols}];
  if (!copy.tensor()) {
    const Buffer fresh = host_.allocate(DType::U8, 1, run.cols);
    device_.download(run, {fresh.tensor().row(0), static_cast<size_t>(run.cols)});
    copy = fresh;
  }
  return {copy.tensor().memory, tensor.type, tensor.rows, tensor.cols, tensor.stride};
}

}  // namespace packdot
