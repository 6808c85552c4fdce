// A block's threads as coroutines. A warp runs as far as it can before the next one starts, so a
// missing barrier shows.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace tc {

class Fibers {
 public:
  static constexpr int kMostThreads = 1024;

  static Fibers& get() {
    static Fibers fibers;
    return fibers;
  }

  void run(int threads, std::function<void(int)> body) {
    body_ = body;
    threads_ = threads;
    for (int i = 0; i < threads; ++i) {
      Fiber& fiber = fibers_[i];
      getcontext(&fiber.context);
      fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
      fiber.context.uc_link = &scheduler_;
      makecontext(&fiber.context, [] { get().enter(); }, 0);
      fiber.is_ready = true;
      fiber.waits_for = 0;
    }
    for (current_ = 0; current_ < threads;) {
      if (fibers_[current_].is_ready) {
        swapcontext(&scheduler_, &fibers_[current_].context);
      } else {
        ++current_;
      }
    }
    for (int i = 0; i < threads; ++i) {
      if (fibers_[i].waits_for) __builtin_trap();  // A GPU would hang.
    }
  }

  // Waits for the rest of this aligned group of threads, and returns the largest of their values.
  uint32_t meet(uint32_t value, int group) {
    Fiber& own = fibers_[current_];
    own.value = value;
    own.waits_for = group;
    own.is_ready = false;
    const int start = current_ / group * group;
    Fiber *first = &fibers_[start], *end = &fibers_[0] + std::min(start + group, threads_);
    const auto has_come = [&](const Fiber& each) { return each.waits_for == group; };
    if (has_come(end[-1]) && std::all_of(first, end, has_come)) {
      for (Fiber* each = first; each < end; ++each) value = std::max(value, each->value);
      for (Fiber* each = first; each < end; ++each) {
        each->brought = each->value;
        each->value = value;
        each->waits_for = 0;
        each->is_ready = true;
      }
      current_ = start;
    }
    swapcontext(&own.context, &scheduler_);
    return own.value;
  }

  int lane() const { return current_ % 32; }

  // The value that a lane of this warp came to the last meeting with.
  uint32_t brought(int lane) const { return fibers_[current_ / 32 * 32 + lane].brought; }

 private:
  struct Fiber {
    ucontext_t context;
    bool is_ready;
    int waits_for;
    uint32_t value, brought;
    char stack[32 << 10];
  };

  void enter() {
    body_(current_);
    fibers_[current_].is_ready = false;
  }

  std::vector<Fiber> fibers_{kMostThreads};
  ucontext_t scheduler_;
  std::function<void(int)> body_;
  int threads_, current_;
};

}  // namespace tc
