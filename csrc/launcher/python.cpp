#include "launcher/python.h"

#include <dlfcn.h>

#include <memory>
#include <stdexcept>

#include "abi.h"
#include "launcher/symbols.h"

namespace tc {
namespace {

using Object = PythonObject*;

// These are all in Python's limited API. Python loads the launcher, so it can find them.
const auto kTakeGil = find_symbol<int()>("PyGILState_Ensure");
const auto kReleaseGil = find_symbol<void(int)>("PyGILState_Release");
const auto kNewTuple = find_symbol<Object(ssize_t)>("PyTuple_New");
const auto kSetItem = find_symbol<int(Object, ssize_t, Object)>("PyTuple_SetItem");
const auto kNewInt = find_symbol<Object(long long)>("PyLong_FromLongLong");
const auto kCall = find_symbol<Object(Object, Object)>("PyObject_CallObject");
const auto kCallWith = find_symbol<Object(Object, ...)>("PyObject_CallFunctionObjArgs");
const auto kIsTrue = find_symbol<int(Object)>("PyObject_IsTrue");
const auto kDecRef = find_symbol<void(Object)>("Py_DecRef");
const auto kFetch = find_symbol<void(Object*, Object*, Object*)>("PyErr_Fetch");
const auto kNormalize = find_symbol<void(Object*, Object*, Object*)>("PyErr_NormalizeException");
const auto kClear = find_symbol<void()>("PyErr_Clear");

// pybind11::detail::type_caster<at::Tensor>::load(handle, bool), which every pybind11 extension of
// PyTorch links to. It is no part of the stable ABI.
constexpr char kLoadTensor[] = "_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb";

// `Carrier` of torch_cutlass/runtime/launcher.py.
Object carrier_class;

struct Release {
  void operator()(Object object) const { kDecRef(object); }
};
using Reference = std::unique_ptr<PythonObject, Release>;

struct Gil {
  const int state = kTakeGil();
  ~Gil() { kReleaseGil(state); }
};

// Only PyTorch can throw the C++ exception that it turns back into a Python one. It does so when
// `isinstance(x, Tensor)` raises, and a carrier makes that raise the exception that it holds.
[[noreturn]] void throw_pending_exception() {
  Object type, value, traceback;
  kFetch(&type, &value, &traceback);
  kNormalize(&type, &value, &traceback);
  const Reference parts[] = {Reference(type), Reference(value), Reference(traceback)};
  // The list ends at a null, so the traceback may be absent.
  const Reference carrier(kCallWith(carrier_class, value, traceback, Object{}));
  void* torch_python = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  const auto load_tensor = find_symbol<bool(void*, Object, bool)>(kLoadTensor, torch_python);
  // It writes to its caster only if it is given a tensor.
  if (void* caster[4] = {}; carrier && load_tensor) load_tensor(caster, carrier.get(), false);
  kClear();
  throw std::runtime_error("torch_cutlass: an exception interrupted the call before its launch");
}

}  // namespace

// A ctypes callback would not do: it prints an exception and drops it, and a signal handler can
// raise one before the callback has entered a `try`.
bool call_python(Object function, std::initializer_list<int64_t> arguments) {
  const Gil gil;
  const Reference tuple(kNewTuple(arguments.size()));
  if (!tuple) throw_pending_exception();
  ssize_t index = 0;
  for (const int64_t argument : arguments) {
    const Object number = kNewInt(argument);
    if (!number) throw_pending_exception();
    kSetItem(tuple.get(), index++, number);
  }
  const Reference result(kCall(function, tuple.get()));
  if (!result) throw_pending_exception();
  return kIsTrue(result.get()) > 0;
}

}  // namespace tc

TC_EXPORT void tc_set_carrier(tc::PythonObject* carrier) { tc::carrier_class = carrier; }
