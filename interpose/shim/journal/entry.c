#include "journal/entry.h"

struct entries journal;
