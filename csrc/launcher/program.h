// A plan in the form that the launcher runs. torch_cutlass/runtime/launcher.py builds it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "abi.h"
#include "launcher/buffer.h"
#include "launcher/call.h"

namespace tc {

// Adds an address to a 64-bit field, or puts a float there. Sources count arguments, then buffers.
struct Relocation {
  int64_t position;
  int64_t source;
};

struct Step {
  std::string name;
  TcEntry entry;
  std::vector<std::byte> arguments;
  std::vector<Relocation> relocations;
};

struct Program {
  // The results, then the workspace.
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  // Why the planner refused the call, if it did.
  std::string error;

  // Allocates, launches, and leaves the first `result_count` buffers in `results`.
  void run(const std::string& op, const Call& call, void* stream, StableIValue* results,
           size_t result_count, std::pmr::memory_resource* scratch) const;
};

}  // namespace tc
