// Graphs and their executables. Each holds the recording that it came from.
#pragma once

#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "graphs/graph_object.h"
#include "journal/entry.h"
#include "journal/recording.h"
#include "journal/stream.h"

void record_graph(struct instance *instance, CUgraph virtual_handle, struct recording *recording);
CUresult record_empty_graph(struct instance *instance, CUgraph virtual_handle);
struct graph *find_graph(CUgraph virtual_handle);
struct recording *find_unshared_recording(CUgraph virtual_handle);
struct graph *find_executable(CUgraphExec virtual_handle);
CUresult record_executable(struct instance *instance, CUgraphExec virtual_handle, CUgraph graph,
                           uint64_t flags);
CUresult record_executable_update(struct instance *instance, CUgraphExec virtual_handle,
                                  CUgraph graph);
CUresult record_graph_launch(struct instance *instance, struct stream *stream,
                             CUgraphExec virtual_handle, struct entry **created_entry);
CUresult finish_graph_launch(struct instance *instance, struct stream *stream,
                             CUgraphExec virtual_handle, struct entry *entry, CUresult result);
CUgraphExec get_entry_executable(struct instance *instance, const struct entry *entry);
void destroy_prebuilt_executable(struct instance *instance, struct object *object);
void retire_collective_executables(struct instance *instance);
void destroy_retired_executables(struct instance *instance);
void release_graph(struct object *object);
CUresult end_capture(struct instance *instance, CUstream virtual_handle, CUgraph *graph);
