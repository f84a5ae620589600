// The driver's private function tables (cuGetExportTable), which NVIDIA's libraries call directly.
// Their layout is undocumented, so calls are only forwarded. The few named slots are inferred from
// use.
#pragma once

#include "base/driver.gen.h"
#include "core/instance.h"

CUresult migrate_context_storage(struct instance *instance);
CUresult get_export_table(const void **table, const CUuuid *id);
