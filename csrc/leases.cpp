#include "leases.h"

#ifndef __linux__

namespace webnn {

#ifndef _WIN32
std::shared_ptr<void> map_under_lease(int, const struct stat&, Pages, Covers) { return nullptr; }
#endif

std::optional<std::filesystem::path> lost_file() { return std::nullopt; }

}  // namespace webnn

#else

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace webnn {
namespace {

// It is sent to our thread alone, which waits for it, so no handler is installed. Anywhere else it would be ignored.
constexpr int kSignal = SIGURG;

// Those on which every write passes through this kernel: ext2 to ext4, XFS, Btrfs, tmpfs, overlayfs, F2FS, ZFS and
// bcachefs. And those that nothing writes: SquashFS, EROFS and ISO 9660.
constexpr std::uint32_t kLocal[] = {0xEF53,     0x58465342, 0x9123683E, 0x01021994,
                                    0x794C7630, 0xF2F52010, 0x2FC12FC1, 0xCA451A4E};
constexpr std::uint32_t kImmutable[] = {0x73717368, 0xE0F5E1E2, 0x9660};

struct View {
    Pages pages;
    int protection = PROT_READ;
};
using Views = std::map<void*, View>;

struct Lease {
    Descriptor file;  // Closed once the views are copies.
    struct stat status;
    std::filesystem::path path;
    Views views;
    bool covers_every_view = false;
    bool is_lost = false;
};

struct State {
    std::mutex mutex;
    std::list<Lease> leases;
    pid_t watcher = 0;
};

// Never destroyed, since the watcher runs until the process ends.
State& state = *new State;
std::atomic<int> lost_count{0};

std::string name_of(int file) { return "/proc/self/fd/" + std::to_string(file); }

// Every mapping of the file that `known` maps. fstat and this list can differ on a file's device, so the list decides.
Views every_view(void* known, std::uint64_t file_size) {
    std::map<std::string, Views> by_file;
    std::string wanted;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        std::uintptr_t start, end;
        std::uint64_t offset;
        char access[5], device[16], inode[24];
        const char* form = "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %15s %23s";
        if (std::sscanf(line.c_str(), form, &start, &end, access, &offset, device, inode) != 6) continue;
        if (inode[0] == '0' || offset >= file_size) continue;
        const std::string file = std::string(device) + " " + inode;
        const auto length = static_cast<std::size_t>(std::min<std::uint64_t>(end - start, file_size - offset));
        const int protection = PROT_READ | (access[1] == 'w' ? PROT_WRITE : 0);
        by_file[file][reinterpret_cast<void*>(start)] = {{offset, length}, protection};
        if (reinterpret_cast<void*>(start) == known) wanted = file;
    }
    return by_file[wanted];
}

Views covered_views(const Lease& lease) {
    if (!lease.covers_every_view) return lease.views;
    Views views = every_view(lease.views.begin()->first, static_cast<std::uint64_t>(lease.status.st_size));
    views.insert(lease.views.begin(), lease.views.end());
    return views;
}

// Whether the file is still as it was: writers are still held off, or else none has written.
bool is_intact(const Lease& lease) {
    std::ifstream details("/proc/self/fdinfo/" + std::to_string(lease.file.get()));
    for (std::string line; std::getline(details, line);) {
        if (line.find(" LEASE ") != std::string::npos) return true;
    }
    struct stat now;
    return fstat(lease.file.get(), &now) == 0 && now.st_ctim.tv_sec == lease.status.st_ctim.tv_sec &&
           now.st_ctim.tv_nsec == lease.status.st_ctim.tv_nsec;
}

// One call replaces a mapping, so a thread that is reading it meanwhile notices nothing.
bool replace_with_copy(const Lease& lease, void* address, View view) {
    const std::size_t length = view.pages.length;
    void* copy = map_copy(lease.file.get(), view.pages);
    if (copy == nullptr) return false;
    // A runtime may have let go of its view while that was copied.
    const bool is_gone = lease.views.count(address) == 0 && covered_views(lease).count(address) == 0;
    if (!is_gone && mprotect(copy, length, view.protection) == 0 &&
        mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, address) != MAP_FAILED) {
        return true;
    }
    munmap(copy, length);
    return is_gone;
}

void give_up(Lease& lease) {
    const Views views = covered_views(lease);
    bool is_saved = false;
    try {
        const auto replace = [&](const auto& view) { return replace_with_copy(lease, view.first, view.second); };
        is_saved = is_intact(lease) && std::all_of(views.begin(), views.end(), replace) && is_intact(lease);
    } catch (const std::exception&) {  // No memory is left, or the disk failed.
    }
    if (!is_saved) {
        lease.is_lost = true;
        ++lost_count;
        for (const auto& [address, view] : views) {
            mmap(address, view.pages.length, view.protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        }
    }
    // Closed, not unlocked: a child that has just been forked shares the lease until it has one of its own.
    lease.file.reset();
}

[[noreturn]] void watch(std::promise<pid_t> started) {
    pthread_setname_np(pthread_self(), "webnn-leases");
    started.set_value(static_cast<pid_t>(syscall(SYS_gettid)));
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, kSignal);
    for (;;) {
        sigwaitinfo(&awaited, nullptr);
        const std::lock_guard lock(state.mutex);
        for (Lease& lease : state.leases) {
            if (lease.file && fcntl(lease.file.get(), F_GETLEASE) != F_RDLCK) give_up(lease);
        }
    }
}

bool start_watcher() {
    if (state.watcher != 0) return true;
    // The thread inherits this mask, and so never takes a signal that is meant for the program.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
        std::promise<pid_t> started;
        auto id = started.get_future();
        std::thread(watch, std::move(started)).detach();
        state.watcher = id.get();
    } catch (const std::system_error&) {  // The process may have no more threads.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return state.watcher != 0;
}

// The file is opened anew, because a lease lasts as long as any descriptor or mapping that shares its opening.
int open_with_lease(int file) {
    const int opened = open(name_of(file).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (opened < 0) return -1;
    if (start_watcher()) {
        const f_owner_ex owner{F_OWNER_TID, state.watcher};
        if (fcntl(opened, F_SETOWN_EX, &owner) == 0 && fcntl(opened, F_SETSIG, kSignal) == 0 &&
            fcntl(opened, F_SETLEASE, F_RDLCK) == 0) {
            return opened;
        }
    }
    close(opened);
    return -1;
}

// A child has the mappings, but neither the thread nor the leases' signals.
void renew_in_child() {
    state.watcher = 0;
    for (Lease& lease : state.leases) {
        if (!lease.file) continue;
        const Descriptor renewed(open_with_lease(lease.file.get()));
        if (!renewed || !is_intact(lease) || dup3(renewed.get(), lease.file.get(), O_CLOEXEC) < 0) give_up(lease);
    }
    state.mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, renew_in_child);

// Each lease takes a descriptor, and most of those are left to the program.
bool can_spare_a_descriptor() {
    rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && state.leases.size() < limit.rlim_cur / 4;
}

template <std::size_t kCount>
bool lies_on(int file, const std::uint32_t (&types)[kCount]) {
    struct statfs system;
    return fstatfs(file, &system) == 0 && std::count(types, types + kCount, static_cast<std::uint32_t>(system.f_type));
}

// The end of the list if there is none to be had.
std::list<Lease>::iterator lease_on(int file, const struct stat& status) {
    const auto found = std::find_if(state.leases.begin(), state.leases.end(), [&](const Lease& lease) {
        return lease.file && lease.status.st_dev == status.st_dev && lease.status.st_ino == status.st_ino &&
               !was_written(lease.status, status);
    });
    if (found != state.leases.end() || !lies_on(file, kLocal) || !can_spare_a_descriptor()) return found;
    const int leased = open_with_lease(file);
    if (leased < 0) return found;
    const auto lease = state.leases.emplace(state.leases.end());
    lease->file.reset(leased);
    lease->status = status;
    std::error_code ignored;
    lease->path = std::filesystem::read_symlink(name_of(file), ignored);
    return lease;
}

void release(std::list<Lease>::iterator lease, void* view) {
    const std::lock_guard lock(state.mutex);
    munmap(view, lease->views.extract(view).mapped().pages.length);
    if (!lease->views.empty()) return;
    if (lease->is_lost) --lost_count;
    state.leases.erase(lease);
}

}  // namespace

std::shared_ptr<void> map_under_lease(int file, const struct stat& status, Pages pages, Covers covers) {
    temporary_folder();
    auto unmap = [pages](void* mapped) { munmap(mapped, pages.length); };
    std::unique_ptr<void, decltype(unmap)> view(map_pages(file, pages), unmap);
    if (lies_on(file, kImmutable)) return view;
    std::unique_lock lock(state.mutex);
    const auto lease = lease_on(file, status);
    if (lease == state.leases.end()) return nullptr;
    lease->views[view.get()] = {pages};
    lease->covers_every_view |= covers == Covers::kEveryView;
    lock.unlock();
    return {view.release(), [lease](void* mapped) { release(lease, mapped); }};
}

std::optional<std::filesystem::path> lost_file() {
    if (lost_count.load() == 0) return std::nullopt;
    const std::lock_guard lock(state.mutex);
    for (const Lease& lease : state.leases) {
        if (lease.is_lost) return lease.path;
    }
    return std::nullopt;
}

}  // namespace webnn

#endif
