// Notifies the supervisor that this process ends without a failure: with status 0, or by exec. Only
// its parent can learn a process's status, and that may hide a worker's failure.
#pragma once

void start_exit_reporting(void);
