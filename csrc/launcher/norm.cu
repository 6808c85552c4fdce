// A norm with the additions round it. A team of threads holds a row in its registers.
#include "launcher/norms.cuh"
#include "launcher/rounding.cuh"

namespace tc {

template <class T, bool kIsLean, bool kQuantizes>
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
    if constexpr (kTrainsInFp8 || !kQuantizes) run(block, thread, shared);
  }

 private:
  __device__ __forceinline__ void run(unsigned block, unsigned thread, Shared& shared) const {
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
    const TcMatrix& added = kQuantizes || args.addend.data ? args.addend : args.residual;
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
      if (!kQuantizes && args.residual.data) load(other, args.residual);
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
      if constexpr (kQuantizes) {
        x[i].pack(y, args.out.dtype);
        if (args.out.data) x[i].store(out, columns.column(i), columns.length(i));
        x[i].settle(args.out.dtype);
      } else {
        if (args.residual.data) y.add(other[i].floats(args.residual.dtype).values);
        Held<T>::write(y, out, columns.column(i), columns.length(i));
      }
    }
    if constexpr (kQuantizes) {
      if (lane == 0 && n > 0) at(args.statistics, row, 0) = norm.mean;
      if (lane == 0 && n > 0) at(args.statistics, row, 1) = norm.factor;
      quantize(x, columns, row, team);
      if (row == 0) write_vectors(columns);
    }
  }

  static __device__ __forceinline__ float& at(const TcMatrix& matrix, int64_t row, int column) {
    return static_cast<float*>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride];
  }

  __device__ __forceinline__ void quantize(const Held<T> (&y)[kStrips], const Columns& columns,
                                           unsigned row, BlockTeam& team) const {
    constexpr int kBlock = 128, kBlockThreads = kBlock / kStripLength;
    static_assert(kStrips == 4);
    const TcQuantized& result = args.quantized;
    const bool is_whole = result.sharing == TC_WHOLE_ROW;
    Magnitude maxima[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) maxima[i] = y[i].strip.maximum();
    // A thread of a team of 8 has two strips in each block, and one of a team of 4 has all in one.
    if (is_whole || team.threads < kBlockThreads) {
      maxima[0] = maxima[1] = larger(maxima[0], maxima[1]);
      maxima[2] = maxima[3] = larger(maxima[2], maxima[3]);
    }
    const bool has_one = is_whole || team.threads < kBlockThreads / 2;
    if (has_one) maxima[0] = larger(maxima[0], maxima[2]);

    auto* values = static_cast<uint8_t*>(result.values.data) + row * result.values.row_stride;
    const WarpTeam of_block{team.threads < kBlockThreads ? team.threads : kBlockThreads};
    float scale = 0, factor = 0;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if (i == 0 || !has_one) {
        const bool spans_team = i == 0 && is_whole;
        scale = scale_for(TC_E4M3, spans_team ? team.largest(maxima[i]) : of_block.largest(maxima[i]));
        factor = 1 / scale;
      }
      const int column = columns.column(i), length = columns.length(i);
      if (length <= 0) continue;
      if ((is_whole ? column : column % kBlock) == 0) at(result.scales, row, column / kBlock) = scale;
      uint2 bytes[1];
      round_strips<TC_E4M3>(bytes, [&](int, int j) { return y[i][j] * factor; });
      if constexpr (std::is_same_v<T, Strided>) {
        scatter_bytes(values + column, bytes[0], length);
      } else {
        store_aligned(values + column, bytes[0]);
      }
    }
  }

  __device__ __forceinline__ void write_vectors(const Columns& columns) const {
#pragma unroll 1
    for (int i = 0; i < kStrips && columns.length(i) > 0; ++i) {
      const int column = columns.column(i), length = columns.length(i);
      Floats bias = {};
      if (!kIsLean && args.norm.bias.data) bias = read_cached<T>(args.norm.bias, 0, column, length);
      using Wide = std::conditional_t<std::is_same_v<T, Strided>, Strided, Mixed>;
      const Row<Wide> first{static_cast<char*>(args.vectors.data), 1, TC_F32};
      Held<Wide>::write(read_scales<T>(args.norm, scalars, columns, i), first, column, length);
      Held<Wide>::write(bias, first + args.vectors.row_stride, column, length);
    }
  }
};

template <bool kQuantizes>
int launch_instance(const TcNormArgs& args, const InstanceChoice& choice) {
  return choice.run([&](auto type) {
    using T = decltype(type);
    return is_lean(args.norm) ? Normalize<T, kIsNarrow<T>, kQuantizes>::launch(args)
                              : Normalize<T, false, kQuantizes>::launch(args);
  });
}

static int normalize(const TcNormArgs& args) {
  if (!covers(args.teams, args.batch * args.m, args.n)) return TC_REFUSED;
  InstanceChoice choice(args.x.dtype);
  choice.see(args.n);
  choice.see({args.x, args.addend, args.residual, args.out, args.stream});
  choice.see({args.norm.weight, args.norm.bias}, true);
  if (!args.quantized.scales.data) return launch_instance<false>(args, choice);
  if (args.residual.data) return TC_REFUSED;
  if (args.out.dtype != args.x.dtype) choice.rule_out_narrow();
  return launch_instance<true>(args, choice);
}

}  // namespace tc

TC_DEFINE_ENTRY(norm, tc::normalize)
