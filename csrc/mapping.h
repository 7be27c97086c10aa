// Files as memory that no writer can change or take away. Nothing here touches Python.
//
// A plain mapping shows what is later written to its file, and kills the process once the file is shortened. So a
// file's own pages are used only where the system keeps writers from them: under a lease on Linux, through a clone on
// macOS, and with writing denied on Windows. Anything else is copied.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>

#include "buffer.h"

namespace webnn {

// A read-only view of part of a file. Throws std::system_error when the system refuses, and std::length_error when the
// file ends before the part does, or changes while it is copied.
Buffer map_file(const std::filesystem::path& path, std::uint64_t offset, std::size_t size);

// An empty buffer. While it lives, the mappings that other libraries make of the file are safe too, if that takes no
// copy now. Throws std::system_error.
Buffer guard_file(const std::filesystem::path& path);

inline void check_length(std::uint64_t file_size, std::uint64_t offset, std::size_t size) {
    if (offset > file_size || size > file_size - offset) {
        throw std::length_error("the file has " + std::to_string(file_size) + " bytes, too few for " +
                                std::to_string(size) + " bytes at offset " + std::to_string(offset));
    }
}

[[noreturn]] inline void throw_changed() { throw std::length_error("the file changed while it was read"); }

}  // namespace webnn
