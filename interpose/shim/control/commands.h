// The thread that executes the supervisor's commands, even while the program is idle.
#pragma once

void *run_command_thread(void *unused);
