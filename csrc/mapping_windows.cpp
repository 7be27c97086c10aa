#ifdef _WIN32

#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

#include <cstring>
#include <system_error>

#include "mapping.h"

namespace webnn {
namespace {

constexpr DWORD kNoWriters = FILE_SHARE_READ | FILE_SHARE_DELETE;

[[noreturn]] void throw_last_error() {
    throw std::system_error(static_cast<int>(GetLastError()), std::system_category());
}

std::shared_ptr<void> own(HANDLE handle) {
    if (handle == nullptr || handle == INVALID_HANDLE_VALUE) throw_last_error();
    return {handle, [](HANDLE open) { CloseHandle(open); }};
}

HANDLE open_file(const std::filesystem::path& path, DWORD sharing) {
    return CreateFileW(path.c_str(), GENERIC_READ, sharing, nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
}

bool met_a_writer(HANDLE opened) { return opened == INVALID_HANDLE_VALUE && GetLastError() == ERROR_SHARING_VIOLATION; }

BY_HANDLE_FILE_INFORMATION status_of(HANDLE file) {
    BY_HANDLE_FILE_INFORMATION status;
    if (!GetFileInformationByHandle(file, &status)) throw_last_error();
    return status;
}

}  // namespace

Buffer map_file(const std::filesystem::path& path, std::uint64_t offset, std::size_t size) {
    const HANDLE opened = open_file(path, kNoWriters);
    const bool has_writer = met_a_writer(opened);
    const auto file = own(has_writer ? open_file(path, kNoWriters | FILE_SHARE_WRITE) : opened);
    const auto before = status_of(file.get());
    check_length(static_cast<std::uint64_t>(before.nFileSizeHigh) << 32 | before.nFileSizeLow, offset, size);
    if (size == 0) return allocate(0);

    SYSTEM_INFO system;
    GetSystemInfo(&system);
    const auto lead = static_cast<std::size_t>(offset % system.dwAllocationGranularity);
    const std::uint64_t start = offset - lead;
    const auto mapping = own(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr));
    void* view = MapViewOfFile(mapping.get(), FILE_MAP_READ, static_cast<DWORD>(start >> 32),
                               static_cast<DWORD>(start & 0xFFFFFFFFu), lead + size);
    if (view == nullptr) throw_last_error();
    // Writers are refused only for as long as the handle is open.
    std::shared_ptr<void> owner(view, [file](void* mapped) { UnmapViewOfFile(mapped); });
    auto* data = static_cast<std::uint8_t*>(view) + lead;
    if (!has_writer) return {owner, data, size, true};

    const Buffer copy = allocate(size);
    std::memcpy(copy.data, data, size);
    const auto after = status_of(file.get());
    if (CompareFileTime(&before.ftLastWriteTime, &after.ftLastWriteTime) != 0) throw_changed();
    return {copy.owner, copy.data, size, true};
}

Buffer guard_file(const std::filesystem::path& path) {
    const HANDLE opened = open_file(path, kNoWriters);
    return {met_a_writer(opened) ? nullptr : own(opened), nullptr, 0, true};
}

}  // namespace webnn

#endif
