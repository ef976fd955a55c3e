// The staging threads, which live as long as the process.
#pragma once

#include <functional>

namespace qdp {

// The most threads that stage at once, counting the one that waits for the transfer.
int MaxThreads();

// All of them, or three quarters on a host that is busy.
int ThreadsForShortTransfer();

// Says that a thread lost its core in mid-slice. The host then counts as busy for a while.
void ReportHoldUp();

// Has `count` threads call `work`, each after what it was given before. Some may come too late
// to find anything left to do.
void ShareWork(const std::function<void()>& work, int count);

}  // namespace qdp
