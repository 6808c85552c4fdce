// The kernel of every op: look the call up, have Python plan it if it is new, and run the program.
#include <array>
#include <atomic>
#include <optional>
#include <utility>

#include "launcher/cuda_calls.h"
#include "launcher/plan_cache.h"

// CPU builds of PyTorch lack these.
#pragma weak aoti_torch_create_cuda_guard
#pragma weak aoti_torch_delete_cuda_guard
#pragma weak aoti_torch_get_current_cuda_stream

namespace tc {

// Numbers that Python changes when plans change: torch_cutlass/runtime/settings.py.
struct Settings {
  std::atomic<int64_t> options;
  std::atomic<int64_t> generation;
};

namespace {

// Of all that the launcher and torch_cutlass/runtime agree on, apart from abi.h.
constexpr int kProtocolVersion = 4;
constexpr size_t kMaxOps = 128;
constexpr size_t kScratchBytes = 8192;

// An interrupted Python callback returns garbage, so both answer through a pointer.
using Planner = void (*)(const int64_t* key, int64_t length, const int64_t* values, Program*);
using Tf32Reader = void (*)(int64_t* allowed);

struct Op {
  std::string name;
  std::vector<Parameter> parameters;
  Planner plan;
  Tf32Reader read_tf32;
  const Settings* settings;
  PlanCache cache;
};

// Makes a GPU current for as long as it lives. Tests run CPU tensors, which need nothing.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) {
    if (device.type != aoti_torch_device_type_cuda()) return;
    if (!aoti_torch_create_cuda_guard || !aoti_torch_get_current_cuda_stream) {
      throw std::runtime_error("torch_cutlass: this build of PyTorch has no CUDA support");
    }
    guard_.reset(ask<CUDAGuardHandle>(aoti_torch_create_cuda_guard, device.index));
    bind_context(device.index);
    stream_ = ask<void*>(aoti_torch_get_current_cuda_stream, device.index);
  }

  bool is_cuda() const { return guard_ != nullptr; }
  void* stream() const { return stream_; }

 private:
  Owned<CUDAGuardHandle, aoti_torch_delete_cuda_guard> guard_;
  void* stream_ = nullptr;
};

int64_t allows_tf32(const Op& op) {
  int64_t allowed = -1;
  op.read_tf32(&allowed);
  if (allowed < 0) throw std::runtime_error(op.name + ": interrupted");
  return allowed;
}

void run(Op& op, StableIValue* stack, size_t result_count) {
  // On the stack: a usual call takes nothing from the heap, and a callback may call an op again.
  std::byte memory[kScratchBytes];
  std::pmr::monotonic_buffer_resource scratch(memory, sizeof memory);

  Call call(op.parameters, stack, &scratch);
  call.extend_key(op.settings->options);
  call.extend_key(call.multiplies_fp32() && allows_tf32(op));
  call.extend_key(op.settings->generation);

  const DeviceScope device(call.device());
  if (const PlanCache::Entry program = op.cache.find(call.key())) {
    return program->run(op.name, call, device.stream(), stack, result_count, &scratch);
  }

  std::optional<RelaxedCapture> relaxed;
  if (device.is_cuda()) relaxed.emplace();
  // No lock is held here: the planner takes the GIL.
  const auto program = std::make_shared<Program>();
  op.plan(call.key().data(), call.key().size(), call.values().data(), program.get());
  if (!program->error.empty()) throw std::runtime_error(program->error);
  program->run(op.name, call, device.stream(), stack, result_count, &scratch);
  // Only now, so that a program in the cache has all its kernels loaded.
  op.cache.insert(call.key(), program);
}

// Never freed: other threads may still be calling while the process exits.
std::array<Op*, kMaxOps> ops;
std::atomic<size_t> op_count;

// A boxed kernel is a bare function, so each op gets a function of its own.
template <size_t kSlot>
void boxed_kernel(StableIValue* stack, uint64_t, uint64_t result_count) {
  run(*ops[kSlot], stack, result_count);
}

template <size_t... kSlots>
constexpr auto boxed_kernels(std::index_sequence<kSlots...>) {
  return std::array{&boxed_kernel<kSlots>...};
}

}  // namespace
}  // namespace tc

TC_EXPORT int tc_protocol_version() { return tc::kProtocolVersion; }

TC_EXPORT int tc_abi_version() { return TC_ABI_VERSION; }

// Installs the kernel of `space::name` for a dispatch key. Returns whether that worked.
TC_EXPORT bool tc_register_op(const char* space, const char* name, const char* dispatch_key,
                              const char* signature, tc::Planner plan, tc::Tf32Reader read_tf32,
                              const tc::Settings* settings, int64_t cached_plans) {
  using namespace tc;
  static constexpr auto kKernels = boxed_kernels(std::make_index_sequence<kMaxOps>());
  const size_t slot = op_count++;
  if (slot >= kMaxOps) return false;
  ops[slot] = new Op{std::string(space) + "." + name,
                     parse_signature(signature),
                     plan,
                     read_tf32,
                     settings,
                     PlanCache(cached_plans)};
  // Deleting the library would remove the kernel.
  TorchLibraryHandle library = nullptr;
  return !aoti_torch_library_init_impl(space, dispatch_key, __FILE__, __LINE__, &library) &&
         !torch_library_impl(library, name, kKernels[slot], TORCH_FEATURE_VERSION);
}
