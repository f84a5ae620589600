// The standby: a second driver instance that already has the program's memory mapped and its
// kernels loaded. A background thread builds it, keeps it up to date, and retires dead instances.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "core/instance.h"

// From a recovery until the next standby is complete, or is known to be unavailable.
extern _Atomic bool is_standby_pending;

bool start_standby_thread(bool keep_standby);
void wake_standby_thread(void);
void stop_standby_thread(void);
void reset_standby_after_fork(void);
void wait_for_standby_thread(void);
void remove_from_standby(struct object *object, void (*unlink_object)(struct object *));
__attribute__((warn_unused_result)) const char *pause_standby_thread(void);
void resume_standby_thread(void);
void delay_standby_rebuild(uint64_t delay_ns);
CUresult take_standby(struct instance **taken);
void fence_standby(void);
void retire_instance(struct instance *instance);
