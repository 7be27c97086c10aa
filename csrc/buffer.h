// Blocks of bytes that NumPy and the runtimes use in place. Nothing here touches Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace webnn {

// One cache line: enough for AVX-512 loads and for LiteRT's host buffers.
constexpr std::size_t kAlignment = 64;

// `data` stays valid for as long as any copy of `owner` lives.
struct Buffer {
    std::shared_ptr<void> owner;
    std::uint8_t* data;
    std::size_t size;
    bool read_only;
};

// Zero-filled, writable and aligned to kAlignment. Throws std::bad_alloc.
Buffer allocate(std::size_t size);

}  // namespace webnn
