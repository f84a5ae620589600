// Host functions and stream callbacks. Each runs exactly once, and never sees a recovered fault.
#pragma once

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/callback_order.h"

CUresult replay_host_callback(struct instance *instance, struct host_callback *callback);
void check_callback_order(void);
CUresult enqueue_host_callback(struct instance *instance, struct host_callback requested,
                               unsigned flags);
