#include "convert.h"

#include <algorithm>

namespace webnn {
namespace {

// The range is tested once a block, so that the inner loop has no branch and vectorises.
constexpr std::size_t kBlock = 4096;

// Adding 2**31 moves int32's range onto uint32's, so a value fits exactly when the high half is then zero.
// That takes only an addition and an OR, which baseline SSE2 and NEON have; SSE2 has no 64-bit comparison.
inline std::uint64_t biased(std::int64_t value) { return static_cast<std::uint64_t>(value) + 0x80000000u; }

// A full block has a constant trip count, without which GCC does not vectorise at -O2.
inline bool narrow_block(const std::int64_t* __restrict source, std::int32_t* __restrict target, std::size_t count) {
    std::uint64_t seen = 0;
    for (std::size_t i = 0; i < count; ++i) {
        seen |= biased(source[i]);
        target[i] = static_cast<std::int32_t>(source[i]);
    }
    return (seen >> 32) == 0;
}

}  // namespace

std::optional<std::size_t> narrow(const std::int64_t* source, std::int32_t* target, std::size_t count) {
    std::size_t start = 0;
    while (count - start >= kBlock && narrow_block(source + start, target + start, kBlock)) start += kBlock;
    // What is left starts with either the block that failed or the short last one.
    const std::size_t length = std::min(kBlock, count - start);
    if (narrow_block(source + start, target + start, length)) return std::nullopt;
    const auto overflows = [](std::int64_t value) { return (biased(value) >> 32) != 0; };
    return static_cast<std::size_t>(std::find_if(source + start, source + start + length, overflows) - source);
}

void widen(const std::int32_t* source, std::int64_t* target, std::size_t count) {
    std::copy(source, source + count, target);
}

}  // namespace webnn
