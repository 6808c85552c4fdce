// A traced plan's arithmetic on sizes and strides. torch_cutlass/planner/tracing.py writes it.
// No pack depends on it. torch_cutlass/catalog/abi.py reads this file.
#pragma once

#include <stdint.h>

// Each has Python's meaning. Values are doubles, and integers stay below 2^53, so both are exact.
enum TcOpcode {
  TC_OP_AXIS,      // Size or stride number x of the call.
  TC_OP_CONSTANT,  // Constant number x.
  TC_OP_GUARD,     // Ends the run unless the truth of value x is y.
  TC_OP_CEILING,   // Constant y counts sorted ones after it. The first not below value x, or x.
  TC_OP_ADD,       // From here on, x and y are both values.
  TC_OP_SUB,
  TC_OP_MUL,
  TC_OP_FLOORDIV,
  TC_OP_MOD,
  TC_OP_GCD,
  TC_OP_TRUEDIV,
  TC_OP_POW,
  TC_OP_FLOOR,
  TC_OP_MIN,
  TC_OP_MAX,
  TC_OP_LT,
  TC_OP_LE,
  TC_OP_EQ,
};

// Instruction i computes value i.
struct TcInstruction {
  int32_t opcode, x, y;
};

// Puts a value into a program. `part` counts its buffers, then its steps. `position` counts a
// buffer's sizes and then its strides, or the bytes of a step's arguments.
struct TcPatch {
  int32_t part, position, bytes, value;
};
