#include "log_filter.h"

#include <cstdio>

#if defined(__GLIBC__) || defined(__APPLE__)

#include <atomic>
#include <regex>

namespace webnn {
namespace {

constexpr std::size_t kLongestStart = 200;

// None of these has a destructor, because the filter also runs among the exit handlers.
const std::regex* dropped = nullptr;
std::FILE* filter = nullptr;
std::atomic<std::FILE*> real{nullptr};
int threads = 0;
thread_local int depth = 0;
thread_local std::string* line = nullptr;

void end_line() {
    const std::string start = line->substr(0, kLongestStart);
    if (!std::regex_search(start, *dropped, std::regex_constants::match_continuous)) {
        std::fwrite(line->data(), 1, line->size(), real);
    }
    line->clear();
}

template <typename Result, typename Size>
Result pass_on(void*, const char* text, Size size) {
    if (depth == 0) return static_cast<Result>(std::fwrite(text, 1, static_cast<std::size_t>(size), real));
    for (Size i = 0; i < size; ++i) {
        line->push_back(text[i]);
        if (text[i] == '\n') end_line();
    }
    return static_cast<Result>(size);
}

// It is never closed: another thread may have read the variable, and still be writing.
std::FILE* open_filter() {
#ifdef __APPLE__
    std::FILE* stream = funopen(nullptr, nullptr, pass_on<int, int>, nullptr, nullptr);
    if (stream != nullptr) stream->_file = 2;  // For those who ask `fileno(stderr)`.
#else
    std::FILE* stream = fopencookie(nullptr, "w", {nullptr, pass_on<ssize_t, std::size_t>, nullptr, nullptr});
    if (stream != nullptr) stream->_fileno = 2;
#endif
    if (stream != nullptr) std::setvbuf(stream, nullptr, _IONBF, 0);
    return stream;
}

}  // namespace

bool start_log_filter(const std::string& pattern) {
    if (dropped == nullptr) dropped = new std::regex(pattern);
    if (filter == nullptr && (filter = open_filter()) == nullptr) return false;
    if (depth++ > 0) return true;
    line = new std::string;
    if (threads++ == 0 && stderr != filter) {
        real = stderr;
        stderr = filter;
    }
    return true;
}

void stop_log_filter() {
    if (depth == 0 || --depth > 0) return;
    end_line();
    delete line;
    if (--threads == 0 && stderr == filter) stderr = real;
}

}  // namespace webnn

#else

bool webnn::start_log_filter(const std::string&) { return false; }
void webnn::stop_log_filter() {}

#endif
