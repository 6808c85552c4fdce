// The argument structs of convolutions. torch_cutlass/catalog/abi.py reads this file.
#pragma once

#include "abi.h"

// One of the three spatial axes. Under tap t, place p of `y` sees place
// `start + p * stride + t * dilation` of `x`, which is zero outside, and place
// `first_tap + t * tap_step` of `weight`. So one phase of a transposed convolution is a window too.
struct TcConvAxis {
  int32_t x_size, y_size, weight_size;
  int32_t taps, start, stride, dilation, first_tap, tap_step;
};

// Strides count elements, of 4 bits too. `outer` steps through the batch, or a weight's filters.
// In an interleaved layout `channel` steps through runs of 32 or 64 contiguous channels.
struct TcConvTensor {
  void* data;
  int64_t group, outer, spatial[3], channel;
  int32_t dtype;
  int32_t reserved;
};

// fprop and dgrad   y = act(scale * (x * weight) + bias), reading `weight` along its channels
//                   and along its filters respectively
// wgrad             weight = the sum over all pixels of y * x
// Operands are read 16 bytes at a time, so those that end within 16 bytes are padded with zeros.
struct TcConvArgs {
  static constexpr TcKind kKind = TC_KIND_CONV;
  TcHeader header;
  int32_t batch, groups;
  int32_t channels, filters;  // Of `x` and of `y`, in each group.
  TcConvAxis axes[3];
  int32_t activation;
  int32_t out_bits;  // That an integer result saturates to.
  int32_t workers;   // Blocks of a persistent kernel.
  // wgrad cuts the pixels into `splits` runs of `split_steps` tiles. Each run's sums go to a part
  // of `parts`, from `first_part` on, which is (groups, filters, taps, padded channels). Then the
  // first `summed_parts`, if any, are added in order into `weight`.
  int32_t splits, split_steps, first_part, summed_parts;
  void* parts;
  TcConvTensor x, weight, y;
  TcMatrix scale, bias;  // A column for each filter of all groups.
};

// Packs int8 values two to a byte, the first in the low half, saturating them to 4 bits.
struct TcNibblesArgs {
  static constexpr TcKind kKind = TC_KIND_NIBBLES;
  TcHeader header;
  void* source;   // Aligned to 8 bytes.
  void* target;
  int64_t count;  // Words of 8 values.
};
