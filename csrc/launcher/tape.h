// Straight-line arithmetic on a call's sizes and strides, with guards: launcher/trace_abi.h.
#pragma once

#include <vector>

#include "launcher/call.h"
#include "launcher/trace_abi.h"

namespace tc {

struct Tape {
  std::vector<TcInstruction> code;
  std::vector<double> constants;

  // Whether the trace holds for these axes. If so, `values` has the result of each instruction.
  bool run(const int64_t* axes, std::vector<double>& values) const;
};

}  // namespace tc
