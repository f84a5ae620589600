// The _ptds and _ptsz variants: cuda.h renames each entry point in work.c.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "work.c"
