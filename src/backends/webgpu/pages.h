#pragma once

#include "backends/webgpu/recorder.h"
#include "formats/kv/layout.h"

namespace packdot::webgpu {

/// A page's layout, as shaders name it.
Definitions definitions_of(const kv::PageLayout& layout);

/// Gives a kernel a pool with a page in each row, and shaders/page.wgsl to decode it.
void bind_pages(Kernel& kernel, std::string_view name, const Tensor& pool, const PageShape& shape);

}  // namespace packdot::webgpu
