#include "calls.h"

namespace qdp::circuits {

extern const InstructionSet kAvx512, kAvx2, kBaseline;

const std::vector<const InstructionSet*>& InstructionSets() {
  static const auto available = [] {
    std::vector<const InstructionSet*> sets;
#ifdef QDP_HAS_AVX
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      sets.push_back(&kAvx512);
    }
    if (has_avx2) sets.push_back(&kAvx2);
#endif
    sets.push_back(&kBaseline);
    return sets;
  }();
  return available;
}

}  // namespace qdp::circuits
