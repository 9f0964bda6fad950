#include "runtime/boundary.h"

#include <string>

namespace {

thread_local std::string last_error;
thread_local AtomErrorKind last_error_kind;

}  // namespace

void atom::remember_error(const std::exception& error) {
  last_error = error.what();
  if (dynamic_cast<const std::bad_alloc*>(&error)) last_error_kind = ATOM_ERROR_MEMORY;
  else if (dynamic_cast<const std::runtime_error*>(&error)) last_error_kind = ATOM_ERROR_RUNTIME;
  else last_error_kind = ATOM_ERROR_ARGUMENT;
}

const char* atom_error() { return last_error.c_str(); }
AtomErrorKind atom_error_kind() { return last_error_kind; }
void atom_release(AtomObject* object) { delete object; }
