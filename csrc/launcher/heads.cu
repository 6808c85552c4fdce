// Each head's norm and RoPE, forward and backward. A block serves one of q, k and v. A team of
// threads keeps one token's tables in its registers, and loops over some of that token's heads.
#include "launcher/norms.cuh"

namespace tc {

// A head is two spans: the columns that turn, and those that pass. A thread has a strip from each
// half of one span, so it holds both columns of its pairs.
struct HeadColumns {
  static constexpr int kStrips = 2;

  int columns[kStrips], lengths[kStrips];
  bool turns;

  __device__ __forceinline__ HeadColumns(const TcHeadsArgs& args, int lane) {
    const auto half_in_strips = [](int span) { return (span + 15) / 16 * kStripLength; };
    const int turned = args.turned, passed = args.n - turned;
    turns = lane * kStripLength < half_in_strips(turned);
    const int span = turns ? turned : passed;
    const int half = turns && !args.interleaved ? turned / 2 : half_in_strips(span);
    const int first = lane * kStripLength - (turns ? 0 : half_in_strips(turned));
    columns[0] = first + (turns ? 0 : turned);
    columns[1] = columns[0] + half;
    lengths[0] = strip_length((half < span ? half : span) - first);
    lengths[1] = strip_length(span - half - first);
  }

  __device__ __forceinline__ int column(int i) const { return columns[i]; }
  __device__ __forceinline__ int length(int i) const { return lengths[i]; }
};

// out = x * own + partner * cross. The gradient is the same, with each pair's `cross` exchanged.
template <class T>
struct Rotation {
  Floats own[2], cross[2];

  __device__ __forceinline__ void load(const TcHeadsArgs& args, const HeadColumns& columns,
                                       const RowIndex& token) {
    Floats sin[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      own[i] = table(args, args.cos, columns, token, i);
      sin[i] = table(args, args.sin, columns, token, i);
    }
    for_pairs(args.interleaved, [&](int i, int j, int k, int l) {
      const float first = -sin[i].values[j], second = sin[k].values[l];
      cross[i].values[j] = args.is_backward ? second : first;
      cross[k].values[l] = args.is_backward ? first : second;
    });
  }

  __device__ __forceinline__ void turn(Floats (&x)[2], bool interleaved) const {
    for_pairs(interleaved, [&](int i, int j, int k, int l) {
      const float first = x[i].values[j], second = x[k].values[l];
      x[i].values[j] = fmaf(first, own[i].values[j], second * cross[i].values[j]);
      x[k].values[l] = fmaf(second, own[k].values[l], first * cross[k].values[l]);
    });
  }

 private:
  // Gives the strip and the place of each pair's first column, and then those of its second.
  template <class Visitor>
  static __device__ __forceinline__ void for_pairs(bool interleaved, Visitor visit) {
    if (interleaved) {
#pragma unroll
      for (int p = 0; p < kStripLength; ++p) visit(p / 4, p % 4 * 2, p / 4, p % 4 * 2 + 1);
    } else {
#pragma unroll
      for (int p = 0; p < kStripLength; ++p) visit(0, p, 1, p);
    }
  }

  static __device__ __forceinline__ Floats table(const TcHeadsArgs& args, const TcMatrix& matrix,
                                                 const HeadColumns& columns, const RowIndex& token,
                                                 int i) {
    int column = args.half_tables && !args.interleaved ? columns.column(0) : columns.column(i);
    int length = columns.length(i);
    // Here a strip of the table serves two of the head's.
    const bool spreads = args.half_tables && args.interleaved, is_odd = column / kStripLength % 2;
    if (spreads) {
      column = column / (2 * kStripLength) * kStripLength;
      length = strip_length(args.turned / 2 - column);
    }
    const Floats read = read_cached<T>(matrix, token.start(matrix), column, length);
    if (!spreads) return read;
    Floats spread;
#pragma unroll
    for (int j = 0; j < kStripLength; ++j) {
      spread.values[j] = is_odd ? read.values[j / 2 + kStripLength / 2] : read.values[j / 2];
    }
    return spread;
  }
};

// Without a norm, the backward pass is the forward one with another rotation.
template <class T, bool kThroughNorm>
struct Heads {
  static constexpr int kMostThreads = TC_HEADS_THREADS, kBlocksPerSm = 4;
  // Only with such norms is there room to hold their weights.
  static constexpr bool kIsLean = kIsNarrow<T>;
  static constexpr int kInFlight = kIsNarrow<T> && !kThroughNorm ? 2 : 1;
  using Head = Held<T>[HeadColumns::kStrips];

  struct Shared {
    float strips[kStripLength][kThroughNorm ? kMostThreads : 1];
  };

  TcHeadsArgs args;
  NormScalars scalars[3];

  static int launch(const TcHeadsArgs& args) {
    Heads work{args};
    int64_t blocks = 0;
    for (int i = 0; i < 3; ++i) {
      work.scalars[i] = NormScalars::of(args.parts[i].norm, args.n);
      blocks += args.parts[i].blocks;
    }
    return launch_blocks(args.header, work, blocks);
  }

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    int which = 0;
    for (; block >= args.parts[which].blocks; ++which) block -= args.parts[which].blocks;
    const TcHeadsSpan& part = args.parts[which];
    const unsigned threads = args.threads, teams = kMostThreads / threads;
    const unsigned item = block * teams + thread / threads, step = part.teams, heads = part.heads;
    // A team with no head to take still joins the sums of its warp.
    const bool has_token = item / step < args.batch * args.m;
    const unsigned first = has_token ? item % step : heads;
    const RowIndex token(has_token ? item / step : 0, args.m);
    const HeadColumns columns(args, thread % threads);
    const bool turns = part.turns && columns.turns, has_norm = part.norm.is_present;
    const Row<T> source = token.in<T>(part.source.first), saved = token.in<T>(part.saved.first);
    const Row<T> out = token.in<T>(part.out.first);
    const auto load = [&](Head& strips, const Row<T>& row, bool exists) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        strips[i].template load<true>(row, columns.column(i), exists ? columns.length(i) : 0);
      }
    };
    // The heads of the next trip, so that the memory works while this team computes.
    const auto prefetch = [&](unsigned done) {
#pragma unroll
      for (int h = 0; h < kInFlight; ++h) {
        const unsigned head = first + done + h * step;
        if (head >= heads || !args.prefetches) return;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          (source + head * part.source.head_stride).prefetch(columns.column(i), columns.length(i));
          if (!kThroughNorm || !has_norm) continue;
          (saved + head * part.saved.head_stride).prefetch(columns.column(i), columns.length(i));
        }
      }
    };

    prefetch(0);
    Rotation<T> rotation;
    if (turns) rotation.load(args, columns, token);
    const NormScalars own = scalars[which];
    Floats held_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (kIsLean) held_scales[i] = read_scales<T>(part.norm, own, columns, i);
    }
    const auto scales = [&](int i) {
      return kIsLean ? held_scales[i] : read_scales<T>(part.norm, own, columns, i);
    };
    WarpTeam team{args.threads};
    VectorSums<HeadColumns::kStrips, kIsLean> sums;
#pragma unroll 1
    for (unsigned done = 0; done < heads; done += kInFlight * step) {
      prefetch(done + kInFlight * step);
      Head given[kInFlight], x;
#pragma unroll
      for (int h = 0; h < kInFlight; ++h) {
        const unsigned head = first + done + h * step;
        load(given[h], source + head * part.source.head_stride, head < heads);
        if (kThroughNorm && has_norm) load(x, saved + head * part.saved.head_stride, head < heads);
      }
#pragma unroll
      for (int h = 0; h < kInFlight; ++h) {
        const unsigned head = first + done + h * step;
        Floats values[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          values[i] = given[h][i].floats(source.dtype);
          given[h][i].settle(source.dtype);
        }
        if (!kThroughNorm && has_norm) {
          RowNorm<T, kIsLean, HeadColumns> norm{part.norm, own, columns, given[h]};
          norm.measure(team);
#pragma unroll
          for (int i = 0; i < 2; ++i) values[i] = norm.result(i, scales(i));
        }
        if (turns) rotation.turn(values, args.interleaved);
        if (kThroughNorm && has_norm) {
#pragma unroll
          for (Held<T>& strip : x) strip.settle(saved.dtype);
          RowNorm<T, kIsLean, HeadColumns> norm{part.norm, own, columns, x};
          norm.measure(team, [&](int i) { return values[i]; }, scales);
          if (head >= heads) continue;
#pragma unroll
          for (int i = 0; i < 2; ++i) values[i] = norm.gradient(i, values[i], scales(i), {}, sums);
        }
        if (head >= heads) continue;
        const Row<T> target = out + head * part.out.head_stride;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Held<T>::write(values[i], target, columns.column(i), columns.length(i));
        }
      }
    }
    if constexpr (kThroughNorm) {
      sums.store(part.norm, columns, args.n, block, part.blocks, thread, threads, teams,
                 shared.strips);
    }
  }
};

static int heads(const TcHeadsArgs& args) {
  if (args.threads < 1 || args.threads > kWarp || args.n > args.threads * 16) return TC_REFUSED;
  InstanceChoice choice(args.parts[0].source.first.dtype);
  choice.see(args.n | args.turned / 2);
  choice.see({args.cos, args.sin}, true);
  SumPartials sums{static_cast<int>(args.n)};
  bool has_norm = false;
  for (const TcHeadsSpan& part : args.parts) {
    if (args.batch * args.m * part.heads > INT32_MAX) return TC_REFUSED;
    choice.see({part.source.first, part.saved.first, part.out.first});
    choice.see(part.source.head_stride | part.saved.head_stride | part.out.head_stride);
    choice.see({part.norm.weight, part.norm.bias}, true);
    if (!is_lean(part.norm)) choice.rule_out_narrow();
    has_norm |= part.norm.is_present;
    if (&part != &args.parts[2]) sums.add(part.norm, part.blocks);
  }
  const int status = choice.run([&](auto type) {
    using T = decltype(type);
    return args.is_backward && has_norm ? Heads<T, true>::launch(args)
                                        : Heads<T, false>::launch(args);
  });
  return status ? status : sums.launch(args.header);
}

}  // namespace tc

TC_DEFINE_ENTRY(heads, tc::heads)
