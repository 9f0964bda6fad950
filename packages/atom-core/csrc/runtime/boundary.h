// The C++ side of atom.h: objects that Python holds, and errors that cross to it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <sstream>
#include <stdexcept>

extern "C" {
#include "atom.h"
}

namespace atom {
struct Op;
}

struct AtomObject {
  virtual ~AtomObject() = default;
  // A replay asks this of every op, and a dynamic_cast would keep the whole team waiting.
  virtual const atom::Op* as_op() const { return nullptr; }
};

namespace atom {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Raises ValueError in Python, with the parts joined as its message.
template <class... Parts>
inline __attribute__((always_inline)) void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

template <class T>
T& object_as(AtomObject* object) {
  T* typed = dynamic_cast<T*>(object);
  require(typed != nullptr, "a plan or a table was made for another op");
  return *typed;
}

void remember_error(const std::exception& error);

// No exception may cross the boundary. A failure returns false, and leaves its message for atom_error.
template <class Body>
bool succeeds(Body&& body) noexcept {
  try {
    body();
    return true;
  } catch (const std::exception& error) {
    remember_error(error);
    return false;
  }
}

// A new T, or null if its constructor fails.
template <class T, class... Arguments>
AtomObject* create(const Arguments&... arguments) noexcept {
  AtomObject* object = nullptr;
  succeeds([&] { object = new T(arguments...); });
  return object;
}

}  // namespace atom
