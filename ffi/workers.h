// The staging threads, which live as long as the process.
#pragma once

#include <functional>

namespace qdp {

// How many threads stage at once, counting the one that waits for the transfer.
int StagingThreads();

// Has up to `threads` workers call `work`, after what was shared before. When one call returns,
// there must be nothing left for further threads to start on.
void ShareWork(std::function<void()> work, int threads);

}  // namespace qdp
