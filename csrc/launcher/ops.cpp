// The kernel of every op: look the call up, or else bind it, or else have Python plan it. Then run.
#include <array>
#include <atomic>
#include <optional>
#include <utility>

#include "launcher/choice_table.h"
#include "launcher/cuda_calls.h"
#include "launcher/leading_axes.h"
#include "launcher/plan_cache.h"
#include "launcher/python.h"
#include "launcher/symbols.h"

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

// The version of the interface between the launcher and torch_cutlass/runtime, apart from abi.h.
constexpr int kProtocolVersion = 6;
constexpr size_t kMaxOps = 256;
constexpr size_t kScratchBytes = 8192;

struct Op {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Ranks> folding_ranks;
  // Takes the address and length of the form and of the axes, the same of the folded call, and the
  // addresses of the values, the tables and an empty Program. Returns whether it planned the folded.
  PythonObject* plan;
  // Takes the number of the options.
  PythonObject* allows_tf32;
  const Settings* settings;
  PlanCache cache;
  ChoiceTables tables;
};

// Makes a GPU current for as long as it lives. Tests run CPU tensors, which need nothing.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) {
    if (device.type != kCuda) return;
    if (!aoti_torch_create_cuda_guard || !aoti_torch_get_current_cuda_stream) {
      throw std::runtime_error("torch_cutlass: this build of PyTorch has no CUDA support");
    }
    guard_.reset(ask<CUDAGuardHandle>(aoti_torch_create_cuda_guard, device.index));
    stream_ = ask<void*>(aoti_torch_get_current_cuda_stream, device.index);
    partition_ = partition_of(device.index, stream_);
  }

  bool is_cuda() const { return guard_ != nullptr; }
  void* stream() const { return stream_; }
  int64_t partition() const { return partition_; }

 private:
  Owned<CUDAGuardHandle, aoti_torch_delete_cuda_guard> guard_;
  void* stream_ = nullptr;
  int64_t partition_ = 0;
};

// at::globalContext() and its _SMCarveout_EXPERIMENTAL(). A callback would cost too much each call.
const auto kTorchContext = find_symbol<const void*()>("_ZN2at13globalContextEv");
const auto kCarveoutOf = find_symbol<std::optional<int32_t>(const void*)>(
    "_ZNK2at7Context24_SMCarveout_EXPERIMENTALEv");

int64_t sm_carveout() {
  return kTorchContext && kCarveoutOf ? kCarveoutOf(kTorchContext()).value_or(0) : 0;
}

int64_t address_of(const void* pointer) { return reinterpret_cast<int64_t>(pointer); }

int64_t length_of(const Words& words) { return words.size(); }

std::shared_ptr<Program> new_program(Op& op, const Call& call, size_t result_count,
                                     std::pmr::memory_resource* scratch) {
  const auto program = std::make_shared<Program>();
  const FoldedCall folded(call, op.folding_ranks, scratch);
  const auto table = op.tables.find(bytes_of(folded.form()));
  // No lock is held in Python: the planner takes the GIL.
  const bool is_folded =
      (table && table->bind(folded.axes().data(), program.get())) ||
      call_python(op.plan, {address_of(call.form().data()), length_of(call.form()),
                            address_of(call.axes().data()), length_of(call.axes()),
                            address_of(folded.form().data()), length_of(folded.form()),
                            address_of(folded.axes().data()), length_of(folded.axes()),
                            address_of(call.values().data()), address_of(&op.tables),
                            address_of(program.get())});
  if (!program->error.empty()) throw std::runtime_error(program->error);
  if (is_folded) folded.unfold(*program, result_count);
  return program;
}

void run(Op& op, StableIValue* stack, size_t result_count) {
  // On the stack: a usual call takes nothing from the heap, and a callback may call an op again.
  std::byte memory[kScratchBytes];
  std::pmr::monotonic_buffer_resource scratch(memory, sizeof memory);

  Call call(op.parameters, stack, &scratch);
  const int64_t options = op.settings->options;
  const bool allows_tf32 = call.multiplies_fp32() && call_python(op.allows_tf32, {options});
  const DeviceScope device(call.device());
  call.extend_form(
      {options, allows_tf32, sm_carveout(), device.partition(), op.settings->generation});
  Words key(&scratch);
  key.reserve(call.form().size() + call.axes().size());
  for (const Words* part : {&call.form(), &call.axes()}) {
    key.insert(key.end(), part->begin(), part->end());
  }

  if (const PlanCache::Entry program = op.cache.find(key)) {
    return program->run(op.name, call, device.stream(), stack, result_count, &scratch);
  }

  std::optional<RelaxedCapture> relaxed;
  if (device.is_cuda()) relaxed.emplace();
  const auto program = new_program(op, call, result_count, &scratch);
  program->run(op.name, call, device.stream(), stack, result_count, &scratch);
  // Cached only after its first run, so that a cached program has all its kernels loaded.
  op.cache.insert(key, program);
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
                              const char* signature, const tc::Ranks* ranks, int64_t rank_count,
                              tc::PythonObject* plan, tc::PythonObject* allows_tf32,
                              const tc::Settings* settings, int64_t cached_plans) {
  using namespace tc;
  static constexpr auto kKernels = boxed_kernels(std::make_index_sequence<kMaxOps>());
  const size_t slot = op_count++;
  if (slot >= kMaxOps) return false;
  ops[slot] = new Op{std::string(space) + "." + name,
                     parse_signature(signature),
                     {ranks, ranks + rank_count},
                     plan,
                     allows_tf32,
                     settings,
                     PlanCache(cached_plans),
                     {}};
  // Deleting the library would remove the kernel.
  TorchLibraryHandle library = nullptr;
  return !aoti_torch_library_init_impl(space, dispatch_key, __FILE__, __LINE__, &library) &&
         !torch_library_impl(library, name, kKernels[slot], TORCH_FEATURE_VERSION);
}
