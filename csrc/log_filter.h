// Drops some of the lines that a library prints through C's `stderr`. Nothing here touches Python.
//
// The variable `stderr` is pointed at a stream that passes everything else straight on. Descriptor 2 is left alone,
// since Python, the program's other threads and its child processes all write to that.
#pragma once

#include <string>

namespace webnn {

// Until the matching stop, this thread's lines that start with a match of `pattern` are dropped. The first call's
// pattern holds for all. False, with nothing to stop, where `stderr` is not a variable, as on Windows.
// Calls may nest, and the caller keeps two threads from making them at once.
bool start_log_filter(const std::string& pattern);
void stop_log_filter();

}  // namespace webnn
