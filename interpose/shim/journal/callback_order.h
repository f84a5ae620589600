// Runs each host callback once, and detects work that may have overtaken one.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/stream.h"

struct host_callback {
  CUhostFn function;
  CUstreamCallback status_function;
  CUstream stream;
  void *data;
  bool has_sync_mode;  // from cuLaunchHostFunc_v2. Replay uses the default mode
  unsigned sync_mode;
  struct instance *instance;
  _Atomic int run_state;
  _Atomic bool is_held_by_driver;  // the instance that it was queued in may still call it
  uint64_t barrier_id;             // the last barrier before it was queued
  uint64_t stream_serial;
  bool blocks_work;           // its stream has later work
  _Atomic bool is_overtaken;  // another stream was given work after `blocks_work` was set
  struct host_callback *next;
};

extern _Atomic unsigned pending_callback_count;
extern struct host_callback *host_callbacks;
extern _Atomic bool is_order_uncertain;

bool is_callback_done(const struct host_callback *callback);
void record_work_after_callbacks(const struct stream *stream, bool has_effects);
void record_finished_work(void);
void collect_callbacks(void);
void run_host_callback(struct host_callback *callback, CUresult status);
