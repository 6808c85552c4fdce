// Calls Python from inside an op. What a callback raises leaves the op as that same exception.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace tc {

// A PyObject. Python's headers are not needed to build, so one build serves every Python.
struct PythonObject;

// Takes the GIL, and returns the truth value of `function(*arguments)`.
bool call_python(PythonObject* function, std::initializer_list<int64_t> arguments);

}  // namespace tc
