#include "launcher/leading_axes.h"

namespace tc {

FoldedCall::FoldedCall(const Call& call, const std::vector<Ranks>& ranks,
                       std::pmr::memory_resource* scratch)
    : form_(call.form(), scratch), axes_(call.axes(), scratch), leading_(scratch) {
  if (ranks.empty() || !call.rank_word(0)) return;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const size_t word = call.rank_word(i);
    if (word && (form_[word] < ranks[i].least || form_[word] > ranks[i].most)) return;
  }
  int64_t& rank = form_[call.rank_word(0)];
  if (rank == 2) return;

  // A single row gets the stride that it would have in a contiguous matrix.
  const auto last = axes_.begin() + 2 * (rank - 1);
  int64_t rows = 1, row_stride = last[0] * last[1];
  for (auto axis = axes_.begin(); axis < last; axis += 2) {
    const int64_t size = axis[0], stride = axis[1];
    leading_.push_back(size);
    if (size == 1) continue;
    if (size == 0 || (rows > 1 && row_stride != size * stride)) return;
    rows *= size;
    row_stride = stride;
  }
  axes_.insert(axes_.erase(axes_.begin(), last), {rows, row_stride});
  rank = 2;
  is_folded_ = true;
}

void FoldedCall::unfold(Program& program, size_t result_count) const {
  for (size_t i = 0; is_folded_ && i < result_count; ++i) {
    Buffer& result = program.buffers[i];
    int64_t stride = result.strides[0];
    result.sizes.insert(result.sizes.erase(result.sizes.begin()), leading_.begin(), leading_.end());
    result.strides.erase(result.strides.begin());
    for (auto size = leading_.rbegin(); size != leading_.rend(); stride *= *size++) {
      result.strides.insert(result.strides.begin(), stride);
    }
  }
}

}  // namespace tc
