#include "buffer.h"

#include <cstdlib>
#include <limits>
#include <new>

namespace webnn {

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

}  // namespace webnn
