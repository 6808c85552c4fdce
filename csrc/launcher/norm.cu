// A norm with the additions round it. A team of threads holds a row in its registers.
#include "launcher/norms.cuh"

namespace tc {

template <class T, bool kIsLean>
struct Normalize {
  static constexpr int kMostThreads = TC_NORM_THREADS, kBlocksPerSm = kIsNarrow<T> ? 2 : 1;
  static constexpr int kStrips = TC_NORM_ELEMENTS / kStripLength;
  using Columns = TeamColumns<kStrips>;

  struct Shared {
    BlockTeam::Shared sums;
  };

  TcNormArgs args;
  NormScalars scalars;
  float addend_scale;

  static int launch(const TcNormArgs& args) {
    const Normalize work{args, NormScalars::of(args.norm, args.n),
                         static_cast<float>(args.addend_scale)};
    const TcTeams& teams = args.teams;
    return launch_blocks(args.header, work, teams.blocks, teams.teams * teams.threads);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    const unsigned threads = args.teams.threads, own_team = thread / threads;
    const unsigned rows = args.batch * args.m, wanted = block * args.teams.teams + own_team;
    // A team past the last row holds no columns, and only joins the sums.
    const int n = wanted < rows ? args.n : 0, lane = thread - own_team * threads;
    const Columns columns{lane * kStripLength, static_cast<int>(threads) * kStripLength, n};
    // The last rows are the likeliest to be still in L2.
    const unsigned row = rows - 1 - wanted;
    const RowIndex index(row, args.m);
    const int64_t start = int64_t{row} * n;
    const auto load = [&](Held<T>(&strips)[kStrips], const TcMatrix& matrix) {
      const Row<T> source = index.in<T>(matrix);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        strips[i].template load<true>(source, columns.column(i), columns.length(i));
      }
    };

    Held<T> x[kStrips], other[kStrips];
    load(x, args.x);
    const TcMatrix& added = args.addend.data ? args.addend : args.residual;
    if (added.data) load(other, added);
#pragma unroll
    for (Held<T>& strip : x) strip.settle(args.x.dtype);
    if (args.addend.data) {
      const auto stream = Row<T>::of(args.stream, start);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        Floats sum;
        if (columns.length(i) <= 0) break;
        other[i].settle(args.addend.dtype);
#pragma unroll
        for (int j = 0; j < kStripLength; ++j) {
          sum.values[j] = fmaf(addend_scale, other[i][j], x[i][j]);
        }
        x[i].pack(sum, args.stream.dtype);
        x[i].store(stream, columns.column(i), columns.length(i));
        x[i].settle(args.stream.dtype);
      }
      if (args.residual.data) load(other, args.residual);
    }

    BlockTeam team{args.teams.threads, thread, own_team * threads / kWarp, shared.sums};
    RowNorm<T, kIsLean, Columns> norm{args.norm, scalars, columns, x};
    norm.measure(team);
    const auto out = Row<T>::of(args.out, start);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if (columns.length(i) <= 0) break;
      x[i].keep_packed();
      Floats y = norm.result(i, read_scales<T>(args.norm, scalars, columns, i));
      if (args.residual.data) y.add(other[i].floats(args.residual.dtype).values);
      Held<T>::write(y, out, columns.column(i), columns.length(i));
    }
  }
};

static int normalize(const TcNormArgs& args) {
  if (!covers(args.teams, args.batch * args.m, args.n)) return TC_REFUSED;
  InstanceChoice choice(args.x.dtype);
  choice.see(args.n);
  choice.see({args.x, args.addend, args.residual, args.out, args.stream});
  choice.see({args.norm.weight, args.norm.bias}, true);
  return choice.run([&](auto type) {
    using T = decltype(type);
    return is_lean(args.norm) ? Normalize<T, kIsNarrow<T>>::launch(args)
                              : Normalize<T, false>::launch(args);
  });
}

}  // namespace tc

TC_DEFINE_ENTRY(norm, tc::normalize)
