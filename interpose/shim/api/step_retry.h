// The functions that a step-retry adapter calls; see core/step_state.h. The thread that runs the
// engine's steps calls all of them.
#pragma once

void send_level_notification(void);
