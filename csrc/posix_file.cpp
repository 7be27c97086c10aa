#ifndef _WIN32

#include "posix_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <system_error>

#ifdef __APPLE__
#include <sys/clonefile.h>
#define st_mtim st_mtimespec
#endif

namespace webnn {
namespace {

constexpr std::size_t kChunk = 1 << 20;

// These two give null where they cannot be had.
void* map_clone([[maybe_unused]] int file, [[maybe_unused]] Pages pages) {
#ifdef __APPLE__
    // A clone shares the file's blocks on disk until either is written.
    std::string folder = temporary_folder() + "/webnn-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr) return nullptr;
    const std::string name = folder + "/clone";
    const bool is_cloned = fclonefileat(file, AT_FDCWD, name.c_str(), 0) == 0;
    const Descriptor clone(is_cloned ? open(name.c_str(), O_RDONLY | O_CLOEXEC) : -1);
    unlink(name.c_str());
    rmdir(folder.c_str());
    if (clone) return map_pages(clone.get(), pages);
#endif
    return nullptr;
}

void* map_temporary_copy(int file, Pages pages) {
    std::string name = temporary_folder() + "/webnn-XXXXXX";
    const Descriptor copy(mkostemp(name.data(), O_CLOEXEC));
    if (!copy) return nullptr;
    unlink(name.c_str());
    const std::unique_ptr<char[]> chunk(new char[kChunk]);
    for (std::size_t done = 0; done < pages.length; done += kChunk) {
        const std::size_t size = std::min(kChunk, pages.length - done);
        if (!read_exactly(file, pages.offset + done, chunk.get(), size)) return nullptr;
        if (write(copy.get(), chunk.get(), size) != static_cast<ssize_t>(size)) return nullptr;
    }
    return map_pages(copy.get(), {0, pages.length});
}

}  // namespace

void Descriptor::reset(int number) {
    if (number_ >= 0) close(number_);
    number_ = number;
}

void throw_error(int code) { throw std::system_error(code, std::generic_category()); }

bool was_written(const struct stat& before, const struct stat& after) {
    return before.st_size != after.st_size || before.st_mtim.tv_sec != after.st_mtim.tv_sec ||
           before.st_mtim.tv_nsec != after.st_mtim.tv_nsec;
}

bool read_exactly(int file, std::uint64_t offset, void* target, std::size_t size) {
    for (std::size_t done = 0; done < size;) {
        const auto position = static_cast<off_t>(offset + done);
        const ssize_t count = pread(file, static_cast<char*>(target) + done, std::min(kChunk, size - done), position);
        if (count == 0) return false;
        if (count < 0 && errno != EINTR) throw_error(errno);
        if (count > 0) done += static_cast<std::size_t>(count);
    }
    return true;
}

void* map_pages(int file, Pages pages) {
    void* view = mmap(nullptr, pages.length, PROT_READ, MAP_PRIVATE, file, static_cast<off_t>(pages.offset));
    if (view == MAP_FAILED) throw_error(errno);
    return view;
}

void* map_copy(int file, Pages pages) {
    if (void* view = map_clone(file, pages)) return view;
    if (void* view = map_temporary_copy(file, pages)) return view;
    void* view = mmap(nullptr, pages.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (view == MAP_FAILED) throw_error(errno);
    auto unmap = [pages](void* mapped) { munmap(mapped, pages.length); };
    std::unique_ptr<void, decltype(unmap)> copy(view, unmap);
    if (!read_exactly(file, pages.offset, view, pages.length)) return nullptr;
    mprotect(view, pages.length, PROT_READ);
    return copy.release();
}

const std::string& temporary_folder() {
    static const std::string& folder = *[] {
        const char* given = std::getenv("TMPDIR");
        return new std::string(given != nullptr && *given != '\0' ? given : "/tmp");
    }();
    return folder;
}

}  // namespace webnn

#endif
