// A stand-in for libcuda and libamdhip64. Each stream is a slow thread, so that a missing event is
// a wrong value, or a race that ThreadSanitizer sees.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace fake {

// A stream like XLA's, on the device with this ordinal.
void* NewStream(int ordinal);

void Launch(void* stream, std::function<void()> kernel);
void Synchronize(void* stream);

// Makes a call fail once, after `successes` more of it. Names are CUDA's, for both vendors.
void FailOnce(const std::string& name, int successes);

// Makes memory count as pinned, or no longer.
void Pin(const void* memory, size_t bytes);
void Unpin(const void* memory);

// Plays another thread's capture of a graph. `EndCapture` says whether it is still valid.
void BeginCapture();
bool EndCapture();

// The ordinal of the calling thread's device.
int CurrentDevice();

}  // namespace fake
