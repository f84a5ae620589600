// Checks for the health endpoint that the GPU still runs this process's work. An idle program makes
// no driver calls, so the shim's stream increments `shared_page->probe_count`.
#pragma once

void run_health_probe(void);
