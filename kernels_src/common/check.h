// Host-side checks. They throw, and torch turns the exception into a RuntimeError.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace hk {

template <class Part>
std::string to_text(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else {
    return part;
  }
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw std::runtime_error((to_text(parts) + ...));
}

}  // namespace hk

// The message is only put together on failure.
#define HK_CHECK(condition, ...)               \
  do {                                         \
    if (!(condition)) ::hk::fail(__VA_ARGS__); \
  } while (false)
