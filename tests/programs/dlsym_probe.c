// Prints whether dlsym finds a driver, and whether RTLD_NEXT is still relative to this program.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
  int is_next_correct = dlsym(RTLD_NEXT, "dlsym") == dlsym(RTLD_DEFAULT, "dlsym");
  printf("%d %d\n", dlsym(RTLD_DEFAULT, "cuInit") != NULL, is_next_correct);
}
