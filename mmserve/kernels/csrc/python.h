// Exposes plain functions to Python. Tensors arrive as addresses and structs as bytes, so that the
// extension links against no version of torch. A binding library would take longer to compile than
// the kernels do.
#pragma once

#include <Python.h>

#include <new>
#include <tuple>

#include "simd.h"

namespace {

template <typename T>
T from_python(PyObject* object) {
  if constexpr (std::is_pointer_v<T>)
    return reinterpret_cast<T>(PyBytes_Check(object) ? PyBytes_AS_STRING(object)
                                                     : PyLong_AsVoidPtr(object));
  else if constexpr (std::is_floating_point_v<T>) return PyFloat_AsDouble(object);
  else return PyLong_AsLongLong(object);
}

// `self` holds the function's address.
template <typename... Parameters>
PyObject* call(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  if (count != sizeof...(Parameters))
    return PyErr_Format(PyExc_TypeError, "%zd arguments for a kernel of %zu", count,
                        sizeof...(Parameters));
  auto next = [&] { return *objects++; };
  std::tuple<Parameters...> arguments{from_python<Parameters>(next())...};  // braces keep the order
  if (PyErr_Occurred()) return nullptr;
  auto function = from_python<void (*)(Parameters...)>(self);
  bool had_memory = true;
  Py_BEGIN_ALLOW_THREADS;
  try {
    std::apply(function, arguments);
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

  template <typename... Parameters>
  void def(const char* name, void (*function)(Parameters...)) {
    auto entry = reinterpret_cast<void (*)()>(call<Parameters...>);
    auto method = new PyMethodDef{name, reinterpret_cast<PyCFunction>(entry), METH_FASTCALL};
    PyObject* address = PyLong_FromVoidPtr(reinterpret_cast<void*>(function));
    add(name, address ? PyCFunction_New(method, address) : nullptr);
    Py_XDECREF(address);
  }

  // Null, with Python's error set, if anything failed.
  PyObject* object() const { return module_; }

 private:
  PyObject* module_;
};

}  // namespace
