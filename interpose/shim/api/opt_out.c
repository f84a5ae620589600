// For code that knows that its work cannot be replayed, such as the resident `Worker`.
#include "base/macros.h"
#include "core/state.h"

EXPORT void concordia_disable_protection(const char *reason) { disable_protection(reason); }
