// A call from a compiled program: its buffers, and XLA's threads.
//
// This uses XLA's C interface, so that the library needs no C++ runtime.
#pragma once

#include <immintrin.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

using Index = int64_t;

template <class T>
T min(T a, T b) { return a < b ? a : b; }
template <class T>
T max(T a, T b) { return a > b ? a : b; }
inline Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }

// Uninitialized memory that lasts as long as its scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : block_(malloc(count * sizeof(T) + kCacheLine)) {
    if (!block_) abort();
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(block_); }
  operator T*() const { return (T*)((uintptr_t(block_) + kCacheLine) & -kCacheLine); }

 private:
  static constexpr uintptr_t kCacheLine = 64;
  void* block_;
};

struct Buffer : XLA_FFI_Buffer {
  template <class T>
  T* as() const { return static_cast<T*>(data); }
};

class Call {
 public:
  explicit Call(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  Buffer argument(int index) const { return {*(XLA_FFI_Buffer*)frame_->args.args[index]}; }
  Buffer result(int index) const { return {*(XLA_FFI_Buffer*)frame_->rets.rets[index]}; }

  // Runs task(0) to task(count - 1). The caller starts at once and other threads join as they
  // wake, so a core that another process holds delays no task that it has not begun.
  template <class Task>
  void parallel_for(Index count, const Task& task) const {
    XLA_FFI_ThreadPool_NumThreads_Args size{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE};
    int64_t threads = 1;
    size.ctx = frame_->ctx, size.num_threads = &threads;
    succeeded(frame_->api->XLA_FFI_ThreadPool_NumThreads(&size));
    const Index helpers = max<Index>(min(threads, count) - 1, 0);

    Loop* loop = (Loop*)malloc(sizeof(Loop));
    auto run = [](const void* task, Index index) { (*(const Task*)task)(index); };
    *loop = {.run = run, .task = &task, .count = count, .users = helpers + 1};
    XLA_FFI_ThreadPool_Schedule_Args helper{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE};
    helper.ctx = frame_->ctx, helper.data = loop;
    helper.task = [](void* loop) { ((Loop*)loop)->work(), ((Loop*)loop)->release(); };
    for (Index i = 0; i < helpers; ++i) {
      if (!succeeded(frame_->api->XLA_FFI_ThreadPool_Schedule(&helper))) loop->release();
    }
    loop->work();
    loop->wait();
    loop->release();
  }

 private:
  // It outlives the call, since a thread may wake after the last task.
  struct Loop {
    void (*run)(const void* task, Index index);
    const void* task;
    Index count, users, next = 0;
    int32_t done = 0, is_asleep = 0;

    void work() {
      int32_t own = 0;
      for (Index index; (index = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count; ++own) {
        run(task, index);
      }
      const bool is_last = own && __atomic_add_fetch(&done, own, __ATOMIC_SEQ_CST) == count;
      if (is_last && __atomic_load_n(&is_asleep, __ATOMIC_SEQ_CST)) {
        syscall(SYS_futex, &done, FUTEX_WAKE_PRIVATE, 1);
      }
    }
    // A longer wait than a task takes means that its thread has lost its core. The caller then
    // sleeps, so that the kernel gives that thread this one.
    void wait() {
      constexpr uint64_t kSpinCycles = 100'000;
      const uint64_t start = __rdtsc();
      for (int32_t seen; (seen = __atomic_load_n(&done, __ATOMIC_SEQ_CST)) < count;) {
        if (is_asleep) {
          syscall(SYS_futex, &done, FUTEX_WAIT_PRIVATE, seen, nullptr);
        } else if (__rdtsc() - start > kSpinCycles) {
          __atomic_store_n(&is_asleep, 1, __ATOMIC_SEQ_CST);
        } else {
          _mm_pause();
        }
      }
    }
    void release() {
      if (__atomic_sub_fetch(&users, 1, __ATOMIC_ACQ_REL) == 0) free(this);
    }
  };

  // The calls of the thread pool fail only where there is none.
  bool succeeded(XLA_FFI_Error* error) const {
    XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) frame_->api->XLA_FFI_Error_Destroy(&args);
    return !error;
  }

  XLA_FFI_CallFrame* frame_;
};

// XLA first calls a handler to ask for its version.
inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call)) {
  XLA_FFI_InternalExtension* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
  } else {
    kernel(Call(frame));
  }
  return nullptr;
}

#define EXPORT_KERNEL(kernel)                                                             \
  extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* podserve_##kernel(             \
      XLA_FFI_CallFrame* frame) {                                                         \
    return handle(frame, kernel);                                                         \
  }
