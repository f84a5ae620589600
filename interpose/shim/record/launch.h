// Turns the program's kernel launches into entries.
#pragma once

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/stream.h"

CUresult record_launch(struct instance *instance, struct stream *stream, CUfunction *launch_handle,
                       const CUlaunchConfig *config, void **parameters, void **extra,
                       struct entry **created_entry);
CUresult finish_launch(struct instance *instance, struct stream *stream, struct entry *entry,
                       CUresult result);
