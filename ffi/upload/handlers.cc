// The XLA FFI handlers. They deal with the host, so none is marked safe for command buffers.
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "exchange.h"
#include "xla/ffi/api/ffi.h"

namespace qdp {
namespace {

namespace ffi = xla::ffi;

using Int32Buffer = ffi::Buffer<ffi::S32>;
using Result = ffi::Result<ffi::AnyBuffer>;

// Where a handler runs.
struct Place {
  Platform platform;
  Stream stream;
  int ordinal;

  Device& device() const { return Device::Of(platform, stream, ordinal); }
};

// What a handler is called with.
struct Operands {
  Int32Buffer first;
  Result out;
  ffi::Dictionary attributes;
};

template <typename T>
T Required(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw std::invalid_argument(value.error().message());
  return *value;
}

void Open(Place place, Operands call) { OpenSlot(call.first.untyped_data(), place.device()); }

void Receive(Place place, Operands call) {
  Posted(call.first.untyped_data())
      ->Deliver(call.out->untyped_data(), call.out->size_bytes(), place.stream);
}

void TakeRows(Place place, Operands call) {
  const auto type = static_cast<Type>(Required(call.attributes.get<int32_t>("type")));
  Take(place.device(), call.first.untyped_data(), call.first.element_count() / 2, type,
       call.out->untyped_data(), call.out->size_bytes(), place.stream);
}

template <Platform platform, auto handler>
ffi::Error Guarded(Stream stream, int32_t ordinal, Int32Buffer first, Result out,
                   ffi::Dictionary attributes) {
  try {
    handler({platform, stream, ordinal}, {first, out, attributes});
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("qdp_jax: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("qdp_jax: ") + error.what());
  }
}

template <typename Binding, typename Function>
const ffi::Ffi* Bind(Binding&& context, Function function) {
  return std::move(context)
      .template Arg<Int32Buffer>()
      .template Ret<ffi::AnyBuffer>()
      .Attrs()
      .To(function)
      .release();
}

template <Platform platform, auto handler>
XLA_FFI_Error* Call(XLA_FFI_CallFrame* frame) {
  constexpr auto guarded = Guarded<platform, handler>;
  if constexpr (platform == Platform::kCpu) {
    static const ffi::Ffi* bound =
        Bind(ffi::Ffi::Bind(), [](auto... operands) { return guarded(nullptr, 0, operands...); });
    return bound->Call(frame);
  } else {
    static const ffi::Ffi* bound = Bind(
        ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Ctx<ffi::DeviceOrdinal>(), guarded);
    return bound->Call(frame);
  }
}

template <Platform platform>
constexpr XLA_FFI_Handler* kHandlers[] = {Call<platform, Open>, Call<platform, Receive>,
                                          Call<platform, TakeRows>};

}  // namespace

// In the orders of `PLATFORMS` and `_TARGETS` in qdp_jax/_upload/native.py.
extern "C" [[gnu::visibility("default")]] XLA_FFI_Handler* qdp_handler(int platform, int target) {
  constexpr XLA_FFI_Handler* const* kByPlatform[] = {
      kHandlers<Platform::kCpu>, kHandlers<Platform::kCuda>, kHandlers<Platform::kHip>};
  return kByPlatform[platform][target];
}

extern "C" [[gnu::visibility("default")]] const char* qdp_jaxlib_version() {
  return QDP_JAXLIB_VERSION;
}

}  // namespace qdp
