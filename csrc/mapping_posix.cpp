#ifndef _WIN32

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "leases.h"
#include "mapping.h"
#include "posix_file.h"

namespace webnn {
namespace {

// A part up to this size is read, which costs less than watching its file.
constexpr std::size_t kLargestRead = 64 << 10;

struct OpenFile {
    Descriptor descriptor;
    struct stat status;

    // O_NONBLOCK: opening a named pipe would otherwise wait for a writer.
    explicit OpenFile(const std::filesystem::path& path)
        : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
        if (!descriptor || fstat(descriptor.get(), &status) != 0) throw_error(errno);
        if (S_ISDIR(status.st_mode)) throw_error(EISDIR);
    }
};

Buffer view_of(const OpenFile& file, std::uint64_t offset, std::size_t size) {
    const int number = file.descriptor.get();
    if (size <= kLargestRead) {
        const Buffer copy = allocate(size);
        if (!read_exactly(number, offset, copy.data, size)) throw_changed();
        return {copy.owner, copy.data, size, true};
    }
    const auto lead = static_cast<std::size_t>(offset % static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)));
    const Pages pages{offset - lead, lead + size};
    auto owner = map_under_lease(number, file.status, pages, Covers::kThisView);
    if (owner == nullptr) {
        void* copy = map_copy(number, pages);
        if (copy == nullptr) throw_changed();
        owner.reset(copy, [pages](void* mapped) { munmap(mapped, pages.length); });
    }
    return {owner, static_cast<std::uint8_t*>(owner.get()) + lead, size, true};
}

}  // namespace

Buffer map_file(const std::filesystem::path& path, std::uint64_t offset, std::size_t size) {
    const OpenFile file(path);
    check_length(static_cast<std::uint64_t>(file.status.st_size), offset, size);
    Buffer view = view_of(file, offset, size);
    struct stat after;
    if (fstat(file.descriptor.get(), &after) != 0) throw_error(errno);
    if (size != 0 && was_written(file.status, after)) throw_changed();
    return view;
}

Buffer guard_file(const std::filesystem::path& path) {
    const OpenFile file(path);
    if (file.status.st_size == 0) return allocate(0);
    return {map_under_lease(file.descriptor.get(), file.status, {0, 1}, Covers::kEveryView), nullptr, 0, true};
}

}  // namespace webnn

#endif
