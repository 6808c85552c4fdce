// Quantizes the operands of FP8 experts that are wanted transposed: their weights, the rows that
// are gathered for them, and the gradient of their gate.
#include "launcher/experts_gate.cuh"
#include "launcher/group_lines.cuh"

namespace tc {

// The first pass only finds the maxima.
template <class T, bool kIsFirstPass>
struct QuantizeGroupRows {
  static constexpr int kMostThreads = kTileThreads, kBlocksPerSm = 8 / sizeof(T);

  struct Maxima {
    LineMaxima maxima[2];
  };
  using Shared = std::conditional_t<kIsFirstPass, Maxima, typename TileForms<T>::Shared>;

  TcQuantizeGroupsArgs args;
  unsigned tiles;
  bool is_packed;

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    if constexpr (kTrainsInFp8) {
      // Each pass starts with the data that was touched last, which is still in L2.
      const GroupTile tile(args, kIsFirstPass ? tiles - 1 - block : block);
      if (kIsFirstPass && !tile.is_in_group) return;
      const Seat seat(thread);
      Strip<T> patch[kStripLength];
      load_patch(patch, args, is_packed, tile.group, tile.row + seat.down * kStripLength,
                 tile.column() + seat.across * kStripLength, tile.strips(seat));
      const TileForms<T> forms{patch, tile, args.straight, args.transposed, 0, thread};
      if constexpr (kIsFirstPass) {
        forms.raise_maxima(shared.maxima);
      } else {
        forms.write(args.groups, shared);
      }
    }
  }
};

// A tile of hidden values gives three: the gradients of gate and up, and those values again.
template <class Gate, bool kIsFirstPass>
struct QuantizeGateGradient {
  using T = GateElement;
  static constexpr int kMostThreads = kTileThreads, kBlocksPerSm = 2;

  struct Shared {
    // For each row.
    float weights[kTileEdge];
    // Padded, so that the threads of a row write to different banks.
    float dots[kPatchesAcross][kTileEdge + 1];
    union {
      LineMaxima maxima[2][2];
      typename TileForms<T>::Shared forms;
    };
  };

  TcQuantizeGroupsArgs args;
  unsigned tiles;
  Gate gates;
  TcQuantized absent{};

  __device__ void operator()(unsigned block, unsigned thread, Shared& shared) const {
    if constexpr (kTrainsInFp8) {
      const GroupTile tile(args, kIsFirstPass ? tiles - 1 - block : block);
      if (kIsFirstPass && !tile.is_in_group) return;
      Strip<T> patches[3][kStripLength];
      compute(patches, tile, thread, shared);
#pragma unroll
      for (int o = 2; o >= 0; --o) {
        const TileForms<T> forms{patches[o],
                                 tile,
                                 o == 2 ? absent : args.straight,
                                 o == 2 ? args.hidden : args.transposed,
                                 o == 1 ? int(args.n) : 0,
                                 thread};
        if constexpr (kIsFirstPass) {
          // They take turns, so that one barrier each is enough.
          forms.raise_maxima(shared.maxima[o % 2]);
        } else {
          forms.write(args.groups, shared.forms);
        }
      }
      if (!kIsFirstPass) add_dots(tile, thread, shared);
    }
  }

 private:
  __device__ __forceinline__ void compute(Strip<T> (&patches)[3][kStripLength],
                                          const GroupTile& tile, unsigned thread,
                                          Shared& shared) const {
    const Seat seat(thread);
    // First, while there are registers for it.
    if (thread < kTileEdge) read_weight(tile, thread, shared);
    const Place place{0, tile.row + seat.down * kStripLength,
                      tile.column() + seat.across * kStripLength};
    const T* of_grad = place.in<const T>(args.source);
    const T* of_gate = place.in<const T>(args.pre);
    const int count = tile.strips(seat);
    Strip<T> grad[kStripLength], gate[kStripLength], up[kStripLength];
#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      if (i < count) {
        grad[i] = load_whole<!kIsFirstPass>(of_grad);
        gate[i] = load_whole<!kIsFirstPass>(of_gate);
        up[i] = load_whole<!kIsFirstPass>(of_gate + args.n);
      }
      of_grad = pinned(of_grad + args.source.row_stride);
      of_gate = pinned(of_gate + args.pre.row_stride);
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kStripLength; ++i) {
      const int line = seat.down * kStripLength + i;
      GateGradient found{};
      // The branch also keeps the compiler from starting on all strips at once, and spilling.
      if (i < count) found = gates.backward(grad[i], gate[i], up[i], shared.weights[line]);
#pragma unroll
      for (int o = 0; o < 3; ++o) patches[o][i] = found.strips[o];
      if (!kIsFirstPass) shared.dots[seat.across][line] = found.dot;
    }
  }

  // After a barrier.
  __device__ __forceinline__ void add_dots(const GroupTile& tile, int line,
                                           const Shared& shared) const {
    if (line >= tile.rows) return;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPatchesAcross; ++i) dot += shared.dots[i][line];
    *Place{0, tile.row + line, tile.across}.in<float>(args.dots) = dot;
  }

  __device__ __forceinline__ void read_weight(const GroupTile& tile, int line,
                                              Shared& shared) const {
    float weight = 0;
    if (tile.is_in_group && line < tile.rows) {
      const int64_t choice = index_at(args.index, 0, tile.row + line);
      if (is_row(choice, args.source_rows)) {
        with_type<float>(args.weights.dtype, [&](auto type) {
          weight = static_cast<float>(element<decltype(type)>(args.weights, choice));
        });
      }
    }
    shared.weights[line] = weight;
  }
};

template <class FirstPass, class LastPass, class Extra>
int launch_passes(const TcQuantizeGroupsArgs& args, Extra extra) {
  const int64_t tiles = args.blocks * ceil_div(args.n, kTileEdge);
  const int status = launch_blocks(args.header, FirstPass{args, unsigned(tiles), extra},
                                   args.maxima_words ? tiles : 0);
  if (status != TC_SUCCESS) return status;
  return launch_blocks(args.header, LastPass{args, unsigned(tiles), extra}, tiles);
}

static int quantize_groups(const TcQuantizeGroupsArgs& args) {
  // Leaves an int room to step past the end.
  constexpr int64_t kLongest = 1 << 30;
  const bool is_ragged = args.offs.data != nullptr;
  const int64_t longest = std::max({is_ragged ? args.blocks * kTileEdge : args.m, 2 * args.n,
                                    args.source_rows});
  if (args.n % kStripLength || longest > kLongest || args.band < 1 ||
      (is_ragged ? args.groups > ListBlocks::kMostThreads : args.m % kStripLength)) {
    return TC_REFUSED;
  }
  const bool is_readable = args.activation
                               ? is_packed(args.source, TC_BF16) && is_packed(args.pre, TC_BF16)
                               : args.index.data == nullptr || args.index.dtype == TC_S32;
  if (!is_readable) return TC_REFUSED;
  if (const int status = ListBlocks::launch(args)) return status;
  if (args.activation) {
    return with_gate(args.activation, [&](auto gates) {
      using Gate = decltype(gates);
      return launch_passes<QuantizeGateGradient<Gate, true>, QuantizeGateGradient<Gate, false>>(
          args, gates);
    });
  }
  int status = TC_REFUSED;
  with_type<float>(args.source.dtype, [&](auto type) {
    using T = decltype(type);
    const bool packed = is_packed(args.source, args.source.dtype);
    status = has_whole_lines(args)
                 ? QuantizeGroupLines<T>::launch(args, packed)
                 : launch_passes<QuantizeGroupRows<T, true>, QuantizeGroupRows<T, false>>(
                       args, packed);
  });
  return status;
}

}  // namespace tc

TC_DEFINE_ENTRY(quantize_groups, tc::quantize_groups)
