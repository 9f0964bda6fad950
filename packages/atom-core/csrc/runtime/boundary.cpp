#include "runtime/boundary.h"

#include <string>

namespace {

thread_local std::string last_error;
thread_local bool last_error_was_memory;

}  // namespace

void atom::remember_error(const std::exception& error) {
  last_error = error.what();
  last_error_was_memory = dynamic_cast<const std::bad_alloc*>(&error);
}

const char* atom_error() { return last_error.c_str(); }
bool atom_error_is_memory() { return last_error_was_memory; }
void atom_release(AtomObject* object) { delete object; }
