// Its constructor calls the function whose address is in CALLBACK, under the loader's lock.
#include <stdlib.h>

__attribute__((constructor)) static void run_callback(void) {
  ((void (*)(void))strtoul(getenv("CALLBACK"), NULL, 10))();
}
