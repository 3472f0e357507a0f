// Lets one block tell another, through scratch memory, that it has written something.
//
// A signal is raised by writing a token, 64 random bits drawn for this launch, so the memory needs
// no initial value. Its receiver erases it, which lets a CUDA graph replay the launch. A block may
// wait only for blocks of lower index: those have started, however few SMs are free.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace nybble {

struct Signals {
  uint64_t* words = nullptr;
  uint64_t token = 0;

  /// Signals for one launch.
  static Signals at(void* scratch);

#ifdef __CUDACC__
  /// Publishes this thread's writes, and those that a barrier has ordered before this call.
  __device__ void raise(int index) const { word(index).store(token, cuda::memory_order_release); }

  __device__ void receive(int index) const {
    while (word(index).load(cuda::memory_order_acquire) != token) {
    }
    word(index).store(~token, cuda::memory_order_relaxed);
  }

 private:
  __device__ cuda::atomic_ref<uint64_t, cuda::thread_scope_device> word(int index) const {
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(words[index]);
  }
#endif
};

}  // namespace nybble
