// The library functions that an isolated clone gets from the shim. Each entry names the
// function, the member of `struct isolated_clone` that its handler gets first, and that handler.
#pragma once

#include <stdint.h>

#define CLONE_IMPORTS(X)                                                                        \
  X(malloc, heap, allocate_heap_block)                                                          \
  X(calloc, heap, allocate_zeroed_heap_block)                                                   \
  X(memalign, heap, allocate_aligned_heap_block)                                                \
  X(aligned_alloc, heap, allocate_aligned_heap_block)                                           \
  X(posix_memalign, heap, store_aligned_heap_block)                                             \
  X(strdup, heap, copy_string_to_heap)                                                          \
  X(realloc, heap, resize_heap_block)                                                           \
  X(reallocarray, heap, resize_heap_array)                                                      \
  X(malloc_usable_size, heap, get_heap_block_size)                                              \
  X(free, heap, free_heap_block)                                                                \
  X(getline, heap, read_line)                                                                   \
  X(getdelim, heap, read_delimited_line)                                                        \
  X(__getdelim, heap, read_delimited_line)                                                      \
  X(open, descriptors, open_file)                                                               \
  X(open64, descriptors, open_file)                                                             \
  X(socket, descriptors, open_socket)                                                           \
  X(accept, descriptors, accept_socket)                                                         \
  X(mkstemp, descriptors, open_temporary_file)                                                  \
  X(mkstemp64, descriptors, open_temporary_file)                                                \
  X(eventfd, descriptors, open_eventfd)                                                         \
  X(pipe, descriptors, open_pipe)                                                               \
  X(pipe2, descriptors, open_pipe_with_flags)                                                   \
  X(dup, descriptors, duplicate_descriptor)                                                     \
  X(dup2, descriptors, replace_descriptor)                                                      \
  X(dup3, descriptors, replace_descriptor_with_flags)                                           \
  X(close, descriptors, close_descriptor)                                                       \
  X(pthread_create, threads, create_clone_thread)                                               \
  X(pthread_join, threads, join_clone_thread)                                                   \
  X(pthread_detach, threads, detach_clone_thread)                                               \
  X(poll, threads, poll_until_stopped)                                                          \
  X(pthread_cond_wait, threads, wait_for_condition)                                             \
  X(pthread_cond_timedwait, threads, wait_for_condition_until)                                  \
  X(sched_yield, threads, yield_clone_thread)                                                   \
  X(usleep, threads, sleep_microseconds)                                                        \
  X(nanosleep, threads, sleep_timespec)                                                         \
  X(_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE,      \
    threads, start_cxx_thread)                                                                  \
  X(_ZNSt6thread4joinEv, threads, join_cxx_thread)                                              \
  X(_ZNSt6thread6detachEv, threads, detach_cxx_thread)                                          \
  X(_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE, threads, wait_for_cxx_condition) \
  X(__cxa_atexit, exit_handlers, register_exit_handler)                                         \
  X(__cxa_thread_atexit, exit_handlers, ignore_thread_exit_handler)                             \
  X(ibv_open_device, verbs, open_verbs_device)                                                  \
  X(ibv_close_device, verbs, close_verbs_device)                                                \
  X(ibv_get_async_event, verbs, get_verbs_event)                                                \
  X(pthread_key_create, keys, create_clone_key)                                                 \
  X(pthread_key_delete, keys, delete_clone_key)                                                 \
  X(sigaction, references, set_signal_action)                                                   \
  X(signal, references, set_signal_handler)                                                     \
  X(__register_atfork, references, register_fork_handlers)                                      \
  X(pthread_attr_setstack, references, set_thread_stack)                                        \
  X(mmap, mappings, map_clone_memory)                                                           \
  X(mmap64, mappings, map_clone_memory)                                                         \
  X(mremap, mappings, remap_clone_memory)                                                       \
  X(munmap, mappings, unmap_clone_memory)                                                       \
  X(dlvsym, forwarder, find_versioned_symbol)

#define IMPORT_INDEX(name, ...) IMPORT_##name,

enum { CLONE_IMPORTS(IMPORT_INDEX) IMPORT_COUNT };

struct import {
  void *handler, *context;
};

// Each copy of the forwarder has this replaced by the address of its `struct import` array.
#define IMPORTS_PLACEHOLDER ((uintptr_t)0xC0C0F02A2D1A7AB1)
