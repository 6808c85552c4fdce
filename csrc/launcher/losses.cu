// Each row's loss and gradient from the sums of its terms, a warp to a row. The names are those of
// ops/loss/softmax.py, which is the reference.
#include <cfloat>

#include "launcher/runs.cuh"
#include "launcher/support_abi.h"
#include "launcher/warps.cuh"

namespace tc {

struct Losses {
  static constexpr int kMostThreads = 128, kBlocksPerSm = 8, kRows = kMostThreads / kWarp;
  static constexpr float kLeastMass = 1e-30f;

  struct Shared {};

  TcLossesArgs args;

  static __device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

  static __device__ __forceinline__ float finite(float x, float for_nan) {
    return x != x ? for_nan : std::fmin(std::fmax(x, -FLT_MAX), FLT_MAX);
  }

  __device__ void operator()(int64_t block, unsigned thread, Shared&) const {
    const int64_t row = block * kRows + thread / kWarp, lane = thread % kWarp;
    if (row >= args.m) return;
    const int64_t token = element<int64_t>(args.order, row);
    if (token < 0 || token >= args.tokens) return;
    // The other lanes add zeros, and so learn the first one's factor.
    const float factor = warp_sum(lane == 0 ? finish(row, token) : 0);
    scale_row(args.rows, row, args.k, factor, lane, kWarp);
  }

  // Returns the factor.
  __device__ float finish(int64_t row, int64_t token) const {
    const auto at = [&](const TcMatrix& x) { return element<float>(x, row); };
    const auto of_call = [&](const TcMatrix& x) -> float& { return element<float>(x, token); };
    const float own = at(args.own), offset = at(args.offset), z_loss = args.z_loss;
    const float weight = args.weight.data ? of_call(args.weight) : 1;
    const float sum = offset > 0 ? at(args.raised_mass) : at(args.mass);
    const float mass = sum < kLeastMass ? kLeastMass : sum;
    const float log_odds = std::log(mass) + offset, miss = sigmoid(log_odds);
    const float surprise = std::fmax(log_odds, 0.f) + std::log1p(std::exp(-std::fabs(log_odds)));
    const float log_partition = surprise + own * float(args.scale);
    const float penalty = z_loss ? z_loss * log_partition * log_partition : 0;
    of_call(args.loss) = (surprise + penalty) * weight;
    if (args.moment.data) {
      const float moment = offset > 0 ? at(args.raised_moment) : at(args.moment);
      of_call(args.entropy) = surprise - miss * (offset + float(M_LN2) * moment / mass);
    }
    if (!args.of_loss.data) return 0;

    const float of_surprise = of_call(args.of_loss) * weight;
    float of_probability = of_surprise, of_target = -of_surprise * miss;
    if (z_loss) {
      const float other = of_surprise * (2 * z_loss) * log_partition;
      of_probability += other;
      if (of_probability == 0) of_probability = of_surprise * 1e-10f;
      of_target += other * sigmoid(-log_odds);
    }
    const float of_term = of_probability * (miss / mass);
    const float exact = finite(of_target / of_term * (args.is_capped ? 1 - own * own : 1), 0);
    const __nv_bfloat16 rounded(exact);
    const int64_t target = element<int32_t>(args.target, row);
    if (0 <= target && target < args.n) {
      *Place{0, row, target}.in<__nv_bfloat16>(args.terms) = rounded;
    }
    return of_call(args.factor) = finite(exact / float(rounded), 1) * of_term;
  }
};

static int losses(const TcLossesArgs& args) {
  if (args.own.dtype != TC_F32 || (args.of_loss.data && args.terms.dtype != TC_BF16)) {
    return TC_REFUSED;
  }
  return launch_blocks(args.header, Losses{args}, ceil_div(args.m, Losses::kRows));
}

}  // namespace tc

TC_DEFINE_ENTRY(losses, tc::losses)
