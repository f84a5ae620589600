// A recovery: fence the dead instance, have the engine restore memory, replay the journal in the
// standby, and only then activate the standby. Until then the dead instance stays active, so after
// a refusal the program gets exactly the error that it would have had without the shim.
#pragma once

#include "base/driver.gen.h"
#include "core/instance.h"

void report_refusal(const char *reason, const char *kernel_name);

// Each returns a failure reason, or NULL.
const char *suspend_to_log(void);
const char *resume_from_log(CUdevice device);
void resume_without_supervisor(void);

void cause_fault(const char *call);
void handle_fault(struct instance *dead_instance, CUresult error, const char *call);
