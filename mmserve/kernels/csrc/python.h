// Exposes plain functions to Python. Tensors arrive as addresses and structs as bytes, so that the
// extension links against no version of torch. A binding library would take longer to compile than
// the kernels do.
#pragma once

#include <Python.h>

#include <new>

#include "tape.h"

namespace {

Word to_word(PyObject* object, char format) {
  if (format == 'd') return bit_cast<Word>(PyFloat_AsDouble(object));
  if (PyBytes_Check(object)) return reinterpret_cast<Word>(PyBytes_AS_STRING(object));
  return PyLong_AsLongLong(object);
}

// `self` holds the address of a Kernel.
PyObject* call(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  const Kernel& kernel = *static_cast<const Kernel*>(PyLong_AsVoidPtr(self));
  if (count != kernel.num_parameters)
    return PyErr_Format(PyExc_TypeError, "%zd arguments for a kernel of %d", count,
                        kernel.num_parameters);
  Word arguments[Kernel::kMaxParameters];
  for (int i = 0; i < count; ++i) arguments[i] = to_word(objects[i], kernel.format[i]);
  if (PyErr_Occurred()) return nullptr;
  bool had_memory = true;
  Py_BEGIN_ALLOW_THREADS;
  try {
    kernel(arguments);
  } catch (const std::bad_alloc&) {
    had_memory = false;
  }
  Py_END_ALLOW_THREADS;
  if (!had_memory) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

class Module {
 public:
  explicit Module(const char* name)
      : module_(PyModule_Create((new PyModuleDef{PyModuleDef_HEAD_INIT, name, nullptr, -1}))) {}

  // Takes over the reference to `value`.
  void add(const char* name, PyObject* value) {
    if (module_ && PyModule_AddObject(module_, name, value) < 0) Py_CLEAR(module_);
  }

  // A tape reads the Kernel's address from the function's __self__, and its format from __doc__.
  template <typename... Parameters>
  void def(const char* name, void (*function)(Parameters...)) {
    auto kernel = new Kernel(function);
    auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call));
    auto method = new PyMethodDef{name, entry, METH_FASTCALL, kernel->format};
    PyObject* address = PyLong_FromVoidPtr(kernel);
    add(name, address ? PyCFunction_New(method, address) : nullptr);
    Py_XDECREF(address);
  }

  // Null, with Python's error set, if anything failed.
  PyObject* object() const { return module_; }

 private:
  PyObject* module_;
};

}  // namespace
