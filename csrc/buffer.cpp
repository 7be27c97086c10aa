#include "buffer.h"

#include <cerrno>
#include <cstdlib>
#include <limits>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace webnn {
namespace {

// Touching a mapped page past the end of its file kills the process, so the length is checked first.
void check_length(std::uint64_t file_size, std::uint64_t offset, std::size_t size) {
    if (offset > file_size || size > file_size - offset) {
        throw std::length_error("the file has " + std::to_string(file_size) + " bytes, too few for " +
                                std::to_string(size) + " bytes at offset " + std::to_string(offset));
    }
}

}  // namespace

Buffer allocate(std::size_t size) {
    if (size > std::numeric_limits<std::size_t>::max() - kAlignment) throw std::bad_alloc();
    // calloc gets large blocks from the system already zeroed, so untouched pages cost nothing.
    std::size_t space = size + kAlignment;
    void* start = std::calloc(space, 1);
    if (start == nullptr) throw std::bad_alloc();
    std::shared_ptr<void> owner(start, [](void* block) { std::free(block); });
    std::align(kAlignment, size, start, space);
    return {owner, static_cast<std::uint8_t*>(start), size, false};
}

#ifdef _WIN32

namespace {

[[noreturn]] void throw_last_error() {
    throw std::system_error(static_cast<int>(GetLastError()), std::system_category());
}

std::shared_ptr<void> own(HANDLE handle) {
    if (handle == nullptr || handle == INVALID_HANDLE_VALUE) throw_last_error();
    return {handle, [](HANDLE open) { CloseHandle(open); }};
}

}  // namespace

Buffer map_file(const std::filesystem::path& path, std::uint64_t offset, std::size_t size) {
    const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    const auto file =
        own(CreateFileW(path.c_str(), GENERIC_READ, sharing, nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr));
    LARGE_INTEGER file_size;
    if (!GetFileSizeEx(file.get(), &file_size)) throw_last_error();
    check_length(static_cast<std::uint64_t>(file_size.QuadPart), offset, size);
    if (size == 0) return allocate(0);

    SYSTEM_INFO system;
    GetSystemInfo(&system);
    const auto lead = static_cast<std::size_t>(offset % system.dwAllocationGranularity);
    const std::uint64_t start = offset - lead;
    const auto mapping = own(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr));
    void* view = MapViewOfFile(mapping.get(), FILE_MAP_READ, static_cast<DWORD>(start >> 32),
                               static_cast<DWORD>(start & 0xFFFFFFFFu), lead + size);
    if (view == nullptr) throw_last_error();
    std::shared_ptr<void> owner(view, [](void* mapped) { UnmapViewOfFile(mapped); });
    return {owner, static_cast<std::uint8_t*>(view) + lead, size, true};
}

#else

namespace {

[[noreturn]] void throw_error(int code) { throw std::system_error(code, std::generic_category()); }

struct Descriptor {
    int number;
    ~Descriptor() {
        if (number >= 0) close(number);
    }
};

}  // namespace

Buffer map_file(const std::filesystem::path& path, std::uint64_t offset, std::size_t size) {
    // O_NONBLOCK: opening a named pipe would otherwise wait for a writer.
    const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status;
    if (file.number < 0 || fstat(file.number, &status) != 0) throw_error(errno);
    if (S_ISDIR(status.st_mode)) throw_error(EISDIR);
    check_length(static_cast<std::uint64_t>(status.st_size), offset, size);
    if (size == 0) return allocate(0);

    const auto lead = static_cast<std::size_t>(offset % static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)));
    const std::size_t length = lead + size;
    void* view = mmap(nullptr, length, PROT_READ, MAP_PRIVATE, file.number, static_cast<off_t>(offset - lead));
    if (view == MAP_FAILED) throw_error(errno);
    std::shared_ptr<void> owner(view, [length](void* mapped) { munmap(mapped, length); });
    return {owner, static_cast<std::uint8_t*>(view) + lead, size, true};
}

#endif

}  // namespace webnn
