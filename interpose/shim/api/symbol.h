// An exported function and its name.
#pragma once

struct symbol {
  const char *name;
  void *wrapper;
};
