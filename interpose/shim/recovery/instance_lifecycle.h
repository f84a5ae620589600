// Creates and closes the instances that are loaded from clones of the driver's file.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"

extern __thread unsigned initializing_clone_id;

CUresult init_context_resources(struct instance *instance);
CUresult init_instance_resources(struct instance *instance);
bool is_driver_within_file_size_limit(void);
CUresult prepare_instance(void);
CUresult open_instance(int slot, struct instance **opened);
bool shut_down_instance(struct instance *instance);
bool prepare_unload(struct instance *instance);
void unload_instance(struct instance *instance);
void stop_threads_at_exit(void);
