#include "launcher/tape.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tc {
namespace {

constexpr double kLargestExact = 0x1p53;

// As in Python, it has the divisor's sign.
double remainder_of(double x, double y) {
  if (y == 0) return NAN;
  const int64_t rest = static_cast<int64_t>(x) % static_cast<int64_t>(y);
  return rest && (rest < 0) != (y < 0) ? rest + y : rest;
}

double apply(int32_t opcode, double x, double y) {
  switch (opcode) {
    case TC_OP_ADD:
      return x + y;
    case TC_OP_SUB:
      return x - y;
    case TC_OP_MUL:
      return x * y;
    case TC_OP_FLOORDIV:  // Below 2^53, a quotient that is no integer never rounds up to one.
      return std::floor(x / y);
    case TC_OP_MOD:
      return remainder_of(x, y);
    case TC_OP_GCD:
      return std::gcd(static_cast<int64_t>(x), static_cast<int64_t>(y));
    case TC_OP_TRUEDIV:
      return x / y;
    case TC_OP_POW:
      return std::pow(x, y);
    case TC_OP_FLOOR:
      return std::floor(x);
    case TC_OP_MIN:
      return std::min(x, y);
    case TC_OP_MAX:
      return std::max(x, y);
    case TC_OP_LT:
      return x < y;
    case TC_OP_LE:
      return x <= y;
    case TC_OP_EQ:
      return x == y;
  }
  return NAN;
}

}  // namespace

bool Tape::run(const int64_t* axes, std::vector<double>& values) const {
  if (values.size() < code.size()) values.resize(code.size());
  double* next = values.data();
  for (const auto [opcode, x, y] : code) {
    double value = 0;
    if (opcode > TC_OP_CEILING) {
      value = apply(opcode, values[x], values[y]);
    } else if (opcode == TC_OP_GUARD) {
      if ((values[x] != 0) != y) return false;
    } else if (opcode == TC_OP_CEILING) {
      const double *first = &constants[y] + 1, *end = first + static_cast<size_t>(constants[y]);
      const double* found = std::lower_bound(first, end, values[x]);
      value = found == end ? values[x] : *found;
    } else {
      value = opcode == TC_OP_AXIS ? axes[x] : constants[x];
    }
    // This also catches a division by zero.
    if (!(std::abs(value) < kLargestExact)) return false;
    *next++ = value;
  }
  return true;
}

}  // namespace tc
