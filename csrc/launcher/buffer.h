// A result or a piece of workspace, from PyTorch's allocator.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "launcher/call.h"

namespace tc {

struct Buffer {
  int32_t dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  // Throws what the allocator does, so that Python sees a torch.OutOfMemoryError.
  Tensor allocate(const std::string& op, Device device) const;
};

}  // namespace tc
