// A call on (..., K) has the plan of one on (M, K), if its leading axes are evenly spaced rows.
#pragma once

#include <vector>

#include "launcher/call.h"
#include "launcher/program.h"

namespace tc {

// The ranks that an argument may have in such a call. The first argument has the leading axes.
struct Ranks {
  int64_t least, most;
};

class FoldedCall {
 public:
  // With no `ranks`, or with tensors of other ranks, the call stays as it is.
  FoldedCall(const Call& call, const std::vector<Ranks>& ranks, std::pmr::memory_resource* scratch);

  const Words& form() const { return form_; }
  const Words& axes() const { return axes_; }

  // Gives the results of the folded call's program, which are contiguous, the leading axes back.
  void unfold(Program& program, size_t result_count) const;

 private:
  Words form_, axes_, leading_;
  bool is_folded_ = false;
};

}  // namespace tc
