// Functions that the launcher finds at run time, since it links only to PyTorch's stable ABI.
#pragma once

#include <dlfcn.h>

namespace tc {

// Null if there is none. A C++ name spells its parameters, so a release that changes them lacks it.
template <class Function>
Function* find_symbol(const char* name, void* library = RTLD_DEFAULT) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

}  // namespace tc
