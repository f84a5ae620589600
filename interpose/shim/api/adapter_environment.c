// Makes a serving engine load its adapter, in whatever Python environment it runs. Each process
// does this as it starts, since a wrapper script may have replaced the variables.
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool has_item(const char *list, char separator, const char *item) {
  size_t length = strlen(item);
  for (const char *start = list; start; start = strchr(start, separator)) {
    start += *start == separator;
    if (!strncmp(start, item, length) && (!start[length] || start[length] == separator))
      return true;
  }
  return false;
}

static void append_item(const char *variable, char separator, const char *item) {
  const char *list = getenv(variable) ?: "";
  char *extended;
  if (has_item(list, separator, item) ||
      asprintf(&extended, "%s%.*s%s", list, *list != 0, &separator, item) < 0)
    return;
  setenv(variable, extended, true);
  free(extended);
}

__attribute__((constructor)) static void add_adapter_variables(void) {
  const char *directory = getenv("CONCORDIA_ADAPTERS");
  if (!directory || !getenv("CONCORDIA_SUPERVISOR")) return;
  append_item("PYTHONPATH", ':', directory);
  // If this is set, vLLM loads only the plug-ins that it lists.
  if (getenv("VLLM_PLUGINS")) append_item("VLLM_PLUGINS", ',', "concordia");
  // So does SGLang, but to it an empty list means all plug-ins.
  if (*(getenv("SGLANG_PLUGINS") ?: "")) append_item("SGLANG_PLUGINS", ',', "concordia");
}
