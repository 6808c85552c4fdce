// A norm's gradients. Each team loops over rows, and sums the weight's gradient in its registers.
// Those leave no room for the next row, which is prefetched into L2.
#include "launcher/norms.cuh"

namespace tc {

template <class T, bool kIsLean, int kStrips>
struct NormalizeGrad {
  static constexpr int kMostThreads = TC_NORM_THREADS, kBlocksPerSm = 1;
  // Otherwise the gradient is read twice, the second time from a cache.
  static constexpr bool kHoldsGrad = kStrips * sizeof(Held<T>) <= 64;
  // Otherwise the stream's gradient is read a strip at a time.
  static constexpr bool kHoldsAdded = kHoldsGrad && (kIsLean || kStrips == 2);
  using Columns = TeamColumns<kStrips>;
  using Sums = VectorSums<kStrips, kIsLean>;

  struct Shared {
    BlockTeam::Shared sums;
    float strips[kStripLength][kMostThreads];
  };

  TcNormGradArgs args;
  NormScalars scalars;
  float addend_scale;

  static int launch(const TcNormGradArgs& args) {
    const NormalizeGrad work{args, NormScalars::of(args.norm, args.n),
                             static_cast<float>(args.addend_scale)};
    const TcTeams& teams = args.teams;
    return launch_blocks(args.header, work, teams.blocks, teams.teams * teams.threads);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const int threads = args.teams.threads, teams = args.teams.teams;
    const unsigned own_team = thread / threads, rows = args.batch * args.m;
    const unsigned step = args.teams.blocks * teams;
    const int lane = thread - own_team * threads;
    const Columns all{lane * kStripLength, threads * kStripLength, static_cast<int>(args.n)};
    BlockTeam team{threads, thread, own_team * threads / kWarp, shared.sums};
    Sums sums;
#pragma unroll 1
    for (unsigned first = block * teams; first < rows; first += step) {
      // A team past the last row holds no columns, and only joins the sums.
      const unsigned row = first + own_team;
      const Columns columns{all.first, all.step, row < rows ? all.n : 0};
      differentiate(row, row + step < rows ? row + step : 0, columns, team, sums);
    }
    sums.store(args.norm, all, all.n, block, args.teams.blocks, thread, threads, teams,
               shared.strips);
  }

  // `next` is 0 after the last row.
  __device__ __forceinline__ void differentiate(unsigned row, unsigned next, const Columns& columns,
                                                BlockTeam& team, Sums& sums) const {
    const auto load = [&](const Row<T>& source, int i, auto is_last_read) {
      Held<T> held;
      held.template load<is_last_read>(source, columns.column(i), columns.length(i));
      return held;
    };
    const auto prefetch = [&](const Row<T>& source) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) source.prefetch(columns.column(i), columns.length(i));
    };
    constexpr std::true_type kLast;
    constexpr std::false_type kAgain;
    const RowIndex index(row, args.m);
    const Row<T> stream = index.in<T>(args.stream), given = index.in<T>(args.grad);
    const Row<T> passing = index.in<T>(args.grad_stream);
    const bool adds = args.grad_stream.data != nullptr;

    Held<T> x[kStrips], grads[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      x[i] = load(stream, i, kLast);
      if (kHoldsGrad) grads[i] = load(given, i, kLast);
    }
    if (!kHoldsGrad) prefetch(given);
    if (adds && args.teams.prefetches) prefetch(passing);
#pragma unroll
    for (Held<T>& strip : x) strip.settle(stream.dtype);
    const auto grad = [&](int i, auto is_last_read) {
      return (kHoldsGrad ? grads[i] : load(given, i, is_last_read)).floats(given.dtype);
    };
    const auto scales = [&](int i) { return read_scales<T>(args.norm, scalars, columns, i); };
    RowNorm<T, kIsLean, Columns> norm{args.norm, scalars, columns, x};
    norm.measure(team, [&](int i) { return grad(i, kAgain); }, scales);

    Held<T> added[kStrips] = {};
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if (kHoldsAdded && adds) added[i] = load(passing, i, kLast);
    }
    if (next && args.teams.prefetches > 1) {
      const RowIndex later(next, args.m);
      prefetch(later.in<T>(args.stream));
      prefetch(later.in<T>(args.grad));
    }
    const int64_t start = int64_t{row} * columns.n;
    const auto grad_x = Row<T>::of(args.grad_x, start);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const int column = columns.column(i), length = columns.length(i);
      if (length <= 0) break;
      x[i].keep_packed();
      if (!kHoldsAdded && adds) added[i] = load(passing, i, kLast);
      Floats dx = norm.gradient(i, grad(i, kLast), scales(i), added[i].floats(passing.dtype), sums);
      if (args.grad_x.data) Held<T>::write(dx, grad_x, column, length);
      if (args.grad_addend.data == nullptr) continue;
#pragma unroll
      for (float& each : dx.values) each *= addend_scale;
      Held<T>::write(dx, Row<T>::of(args.grad_addend, start), column, length);
    }
  }
};

static int normalize_grad(const TcNormGradArgs& args) {
  constexpr int kStrips = TC_NORM_ELEMENTS / kStripLength;
  if (!covers(args.teams, args.batch * args.m, args.n)) return TC_REFUSED;
  InstanceChoice choice(args.stream.dtype);
  choice.see(args.n);
  choice.see({args.grad, args.stream, args.grad_stream, args.grad_x, args.grad_addend});
  choice.see({args.norm.weight}, true);
  const int status = choice.run([&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<T, Mixed>) {
      const bool half_covers = args.n <= args.teams.threads * TC_NORM_ELEMENTS / 2;
      if (half_covers) return NormalizeGrad<T, false, kStrips / 2>::launch(args);
    }
    constexpr bool kHasLean = !std::is_same_v<T, Strided>;
    return is_lean(args.norm) ? NormalizeGrad<T, kHasLean, kStrips>::launch(args)
                              : NormalizeGrad<T, false, kStrips>::launch(args);
  });
  SumPartials sums{static_cast<int>(args.n)};
  sums.add(args.norm, args.teams.blocks);
  return status ? status : sums.launch(args.header);
}

}  // namespace tc

TC_DEFINE_ENTRY(norm_grad, tc::normalize_grad)
