// Choices whose best value depends on the host. The benchmarks change them, to compare.
#pragma once

#include <atomic>
#include <cstdint>

namespace qdp {

// In the order of `_TUNABLE` in qdp_jax/_upload/diagnostics.py.
enum Tunable { kThreads, kPrefetch, kStores };

// No number of threads means as many as the host can spare.
inline std::atomic<int64_t> tuning[] = {0, 0, 0};

}  // namespace qdp
