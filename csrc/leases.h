// Linux's file leases, which make a mapping safe at no cost to those who read it. See fcntl(2).
//
// Whoever opens a leased file to write, or truncates it, waits until the lease is given up. A thread of ours is told,
// puts a copy at the address of each mapping, and then gives it up. Other systems have no leases.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#ifndef _WIN32
#include "posix_file.h"
#endif

namespace webnn {

#ifndef _WIN32

enum class Covers { kThisView, kEveryView };

// A read-only mapping, or null if there is no lease to be had: the file is another user's, is open for writing, or can
// be written from another machine. Throws std::system_error.
std::shared_ptr<void> map_under_lease(int file, const struct stat& status, Pages pages, Covers covers);

#endif

// The system makes a writer wait only so long, 45 seconds by default, which a stopped process can miss. Its mappings of
// that file then hold zeros. This names such a file for as long as one of them lives.
std::optional<std::filesystem::path> lost_file();

}  // namespace webnn
