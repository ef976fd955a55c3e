// The XLA FFI handlers of the CPU engine, and the settings that they run with.
#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <string>

#include "calls.h"
#include "xla/ffi/api/ffi.h"

#define QDP_EXPORT extern "C" [[gnu::visibility("default")]]

namespace qdp::circuits {
namespace {

namespace ffi = xla::ffi;

// A position in `InstructionSets()`, and a limit on the threads, or 0 for none.
std::atomic<int> chosen_instructions = 0, most_threads = 0;

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::S32:
      return Type::kInt32;
    case ffi::U32:
      return Type::kUint32;
    case ffi::U64:
      return Type::kUint64;
    case ffi::F32:
      return Type::kFloat32;
    case ffi::F64:
      return Type::kFloat64;
    case ffi::C64:
      return Type::kComplex64;
    case ffi::C128:
      return Type::kComplex128;
    default:
      return Type::kOther;
  }
}

Array ArrayOf(const ffi::AnyBuffer& buffer) {
  const auto axes = buffer.dimensions();
  Require(axes.size() > 0, "an array must have an axis");
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < axes.size(); ++axis) rows *= axes[axis];
  return {buffer.untyped_data(), TypeOf(buffer.element_type()), static_cast<int64_t>(axes.size()),
          rows, axes.back()};
}

template <void (*function)(const Call&)>
ffi::Error Guarded(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  try {
    int threads = pool.num_threads();
    if (const int most = most_threads) threads = std::min(threads, most);
    const auto start = [&](std::function<void()> work) { pool.Schedule(std::move(work)); };
    Call call = {{}, {}, *InstructionSets()[chosen_instructions], {threads, start}};
    for (size_t k = 0; k < operands.size(); ++k) {
      call.operands.push_back(ArrayOf(operands.get<ffi::AnyBuffer>(k).value()));
    }
    for (size_t k = 0; k < results.size(); ++k) {
      call.results.push_back(ArrayOf(*results.get<ffi::AnyBuffer>(k).value()));
    }
    function(call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("qdp_jax: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "qdp_jax: out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("qdp_jax: ") + error.what());
  }
}

template <void (*function)(const Call&)>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* bound = ffi::Ffi::Bind()
                                     .Ctx<ffi::ThreadPool>()
                                     .RemainingArgs()
                                     .RemainingRets()
                                     .To(Guarded<function>)
                                     .release();
  return bound->Call(frame);
}

}  // namespace

// In the order of `TARGETS` in qdp_jax/_core/cpu_engine.py.
QDP_EXPORT XLA_FFI_Handler* qdp_circuit_handler(int target) {
  constexpr XLA_FFI_Handler* kHandlers[] = {Handle<States>, Handle<PullBack>, Handle<Expectations>,
                                            Handle<PullBackExpectations>};
  return kHandlers[target];
}

// The name of one of this processor's instruction sets, or null past the last.
QDP_EXPORT const char* qdp_instruction_set(int position) {
  const auto& sets = InstructionSets();
  return position < static_cast<int>(sets.size()) ? sets[position]->name : nullptr;
}

QDP_EXPORT void qdp_configure_circuits(int instructions, int threads) {
  chosen_instructions = instructions;
  most_threads = threads;
}

}  // namespace qdp::circuits
