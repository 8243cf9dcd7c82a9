// Lut pages. The block sorts the values of every table, and then a warp fits each, a lane a level.
#pragma once

#include "backends/cuda/kernels/page_writer.cuh"

namespace packdot::cuda {

/// A bitonic sort of each `span` of the floats.
PACKDOT_DEVICE void sort_spans(float* values, int count, int span) {
  for (int run = 2; run <= span; run *= 2) {
    for (int step = run / 2; step > 0; step /= 2) {
      in_block(count / 2, [&](int i) {
        const int low = 2 * i - (i & (step - 1));
        const float a = values[low], b = values[low + step];
        if (a > b == ((low & (span - 1) & run) == 0)) values[low] = b, values[low + step] = a;
      });
    }
  }
}

/// How many of the sorted values are at most `border`.
PACKDOT_DEVICE int count_up_to(const float* sorted, int count, float border) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = (low + high) / 2;
    sorted[middle] > border ? high = middle : low = middle + 1;
  }
  return low;
}

/// Lloyd's algorithm from evenly spaced quantiles. Returns this lane's level.
PACKDOT_DEVICE float fit_table(const float* sorted, int count, int levels) {
  const int own = min(static_cast<int>(threadIdx.x % kWarp), levels - 1);
  const int64_t place = int64_t{own} * (count - 1);
  const int below = static_cast<int>(place / (levels - 1));
  const double low = sorted[below], high = sorted[min(below + 1, count - 1)];
  auto level = static_cast<float>(low + (high - low) * (place % (levels - 1)) / (levels - 1));
  for (int step = 0; step < kv::kRefineSteps; ++step) {
    const float border = (level + __shfl_down_sync(kAllLanes, level, 1)) / 2;
    const int end = own == levels - 1 ? count : count_up_to(sorted, count, border);
    const int before = __shfl_up_sync(kAllLanes, end, 1);
    const int first = own == 0 ? 0 : before;
    double sum = 0;
    for (int i = first; i < end; ++i) sum += sorted[i];
    const float mean = first < end ? static_cast<float>(sum / (end - first)) : level;
    const bool moved = fabsf(mean - level) > kv::kSettledMove;
    level = mean;
    if (!__any_sync(kAllLanes, moved)) break;
  }
  return level;
}

PACKDOT_DEVICE void encode_lut(const PageWriter& page) {
  const kv::PageLayout& layout = page.layout;
  const int size = layout.format.group, segments = layout.format.segments;
  const int tables = layout.groups * segments, levels = 1 << layout.format.bits;
  const int span = page.plan.span;
  float* sorted = page.scratch + page.plan.first;
  float* fitted = page.scratch + page.plan.second;
  const auto first_row = [&](int table) { return layout.segment_start(table % segments); };
  const auto end_row = [&](int table) { return layout.segment_start(table % segments + 1); };

  for (int table = 0; table < tables; ++table) {
    const int first = first_row(table), count = (end_row(table) - first) * size;
    in_block(span, [&](int i) {
      sorted[table * span + i] =
          i < count ? page.cell(first + i / size, table / segments)[i % size] : INFINITY;
    });
  }
  sort_spans(sorted, tables * span, span);
  for (int table = threadIdx.x / kWarp; table < tables; table += CompressArgs::kThreads / kWarp) {
    const float level =
        fit_table(sorted + table * span, (end_row(table) - first_row(table)) * size, levels);
    if (const int own = threadIdx.x % kWarp; own < levels) {
      fitted[table * levels + own] = level;
      page.put_half(kv::Array::Codebooks, table * levels + own, level);
    }
  }
  in_block(page.cells(), [&](int index) {
    const int table = index % layout.groups * segments + layout.segment_of(index / layout.groups);
    page.cell(index)[size] = __int_as_float(table);
  });
  page.put_codes([&](int index, float value) {
    const float* table = fitted + __float_as_int(page.cell(index)[size]) * levels;
    int code = 0;
    for (int step = levels / 2; step > 0; step /= 2) {
      if (value > (table[code + step - 1] + table[code + step]) / 2) code += step;
    }
    return code;
  });
}

}  // namespace packdot::cuda
