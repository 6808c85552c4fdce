// Puts a kernel exported from the CuTe DSL behind the common entry signature.
#pragma once

#include <atomic>
#include <mutex>

#include "abi.h"

namespace tc {

// An exported function takes an array of pointers: to each argument, then to its result.
using Exported = void(void**);

// Loads a kernel on its first use on each device, so that a pack costs nothing until then.
class DslKernel {
 public:
  constexpr DslKernel(Exported* init, Exported* load, Exported* run)
      : init_(init), load_(load), run_(run) {}

  int launch(const TcGemmArgs& args) {
    const int32_t device = args.header.device;
    if (device < 0 || device >= kMaxDevices) return TC_REFUSED;
    if (!loaded_[device].load(std::memory_order_acquire)) {
      if (const int32_t error = load(device)) return error;
    }
    // A call with no workers only loads the kernel.
    if (args.schedule.workers == 0) return TC_SUCCESS;
    const TcGemmArgs* address = &args;
    void* stream = args.header.stream;
    int32_t status = TC_SUCCESS;
    void* arguments[] = {&address, &stream, &status};
    run_(arguments);
    return status;
  }

 private:
  static constexpr int kMaxDevices = 128;

  int32_t load(int32_t device) {
    const std::lock_guard lock(mutex_);
    void** library = &library_;
    int32_t status = TC_SUCCESS;
    if (library_ == nullptr) {
      void* arguments[] = {&library, &status};
      init_(arguments);
    }
    if (status == TC_SUCCESS && !loaded_[device]) {
      void* arguments[] = {&library, &device, &status};
      load_(arguments);
      loaded_[device].store(status == TC_SUCCESS, std::memory_order_release);
    }
    return status;
  }

  Exported* init_;
  Exported* load_;
  Exported* run_;
  void* library_ = nullptr;
  std::mutex mutex_;
  std::atomic<bool> loaded_[kMaxDevices] = {};
};

}  // namespace tc

#define TC_DSL_INSTANCE(name, function)                                                     \
  extern "C" tc::Exported _mlir_##name##_cuda_init, _mlir_##name##_cuda_load_to_device,     \
      function;                                                                             \
  static int launch_##name(const TcGemmArgs& args) {                                        \
    static tc::DslKernel kernel(_mlir_##name##_cuda_init, _mlir_##name##_cuda_load_to_device, \
                                function);                                                  \
    return kernel.launch(args);                                                             \
  }                                                                                         \
  TC_DEFINE_ENTRY(name, launch_##name)
