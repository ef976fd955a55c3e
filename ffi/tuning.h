// Choices whose best value depends on the host. The benchmarks change them, to compare.
#pragma once

#include <atomic>
#include <cstdint>

namespace qdp {

// How a large transfer writes to pinned memory.
enum Stores { kCached, kStreamed, kStreamedCopy, kWholeCopy, kDemoted };

// In the order of `_TUNABLE` in qdp_jax/_upload/diagnostics.py.
enum Tunable { kThreads, kYields, kLingerMicroseconds, kStores, kChunkMebibytes, kBuffersInUse };

// No number of threads means as many as the host can spare.
inline std::atomic<int64_t> tuning[] = {0, 0, 500, kCached, 8, 12};

}  // namespace qdp
