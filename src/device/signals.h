// Lets one block tell another, through scratch memory, that it has written something.
//
// A signal is raised by writing a token, 64 random bits drawn for this launch, so the memory needs
// no initial value. Its receiver erases it, which lets a CUDA graph replay the launch. A block may
// wait only for blocks of lower index: those have started, however few SMs are free.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda/atomic>

#include "ptx/global.h"
#endif

namespace nybble {

struct Signals {
  static constexpr int kLetterBytes = 16;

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

  // A letter is a signal with 64 bits of content, written as one. It publishes nothing else, and so
  // arrives sooner. A launch uses either letters or plain signals.

  __device__ void send(int index, uint64_t content) const {
    ptx::store_whole(letter(index), token, content);
  }

  __device__ bool has_come(int index, uint64_t& content) const {
    uint64_t first;
    ptx::load_whole(letter(index), first, content);
    return first == token;
  }

  __device__ void erase(int index) const { ptx::store_whole(letter(index), ~token, 0); }

 private:
  __device__ uint64_t* letter(int index) const { return words + index * (kLetterBytes / 8); }

  __device__ cuda::atomic_ref<uint64_t, cuda::thread_scope_device> word(int index) const {
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(words[index]);
  }
#endif
};

}  // namespace nybble
