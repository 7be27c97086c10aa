// Open files, and private copies of their pages. Not for Windows.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace webnn {

class Descriptor {
public:
    explicit Descriptor(int number = -1) : number_(number) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() { reset(); }

    void reset(int number = -1);
    int get() const { return number_; }
    explicit operator bool() const { return number_ >= 0; }

private:
    int number_;
};

// Part of a file, from the start of a page.
struct Pages {
    std::uint64_t offset;
    std::size_t length;
};

[[noreturn]] void throw_error(int code);

// Whether the file was written between the two. Renaming or deleting it does not count.
bool was_written(const struct stat& before, const struct stat& after);

// False if the file ends first. Throws std::system_error.
bool read_exactly(int file, std::uint64_t offset, void* target, std::size_t size);

// A read-only mapping of the file's own pages. Throws std::system_error.
void* map_pages(int file, Pages pages);

// A read-only mapping of a copy, or null if the file ends first. The copy is an unnamed temporary file, whose pages the
// system can drop, or else memory. Throws std::system_error.
void* map_copy(int file, Pages pages);

// Read from the environment once, so that a thread of ours need not read it while the program changes it.
const std::string& temporary_folder();

}  // namespace webnn
