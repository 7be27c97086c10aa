// int64 <-> int32 conversion at the boundary of a runtime. Nothing here touches Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace webnn {

// Returns the index of the first value that does not fit, in which case `target` is only partly written.
std::optional<std::size_t> narrow(const std::int64_t* source, std::int32_t* target, std::size_t count);

void widen(const std::int32_t* source, std::int64_t* target, std::size_t count);

}  // namespace webnn
