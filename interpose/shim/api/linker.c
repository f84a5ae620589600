// The linker's calls. A linker that another instance could not repeat opens a gap: one with an
// input file, with an option that is a pointer, or that uses the calls without "_v2".
#include <stdbool.h>
#include <stddef.h>

#include "api/device_claim.h"
#include "base/driver.gen.h"
#include "control/provenance.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "objects/linkers.h"
#include "objects/pass.gen.h"

#define LINK_CREATE(call, is_tracked)                                                       \
  CUresult call(unsigned count, CUjit_option *keys, void **values, CUlinkState *link) {     \
    if (!link) return FORWARD(pass_##call(instance, count, keys, values, NULL));            \
    struct linker *linker = allocate_linker((struct jit_options){count, keys, values});     \
    if (!linker) return CUDA_ERROR_OUT_OF_MEMORY;                                           \
    if (!is_tracked) stop_tracking_linker(linker);                                          \
    claim_current_device();                                                                 \
    CUresult result =                                                                       \
        FORWARD(pass_##call(instance, count, keys, values, bind_linker(instance, linker))); \
    if (result) return free_linker(linker), result;                                         \
    return *link = (CUlinkState)linker, CUDA_SUCCESS;                                       \
  }

#define FORWARD_TO_LINKER(call, ...)       \
  FORWARD(migrate_linker(instance, linker) \
              ?: pass_##call(instance, get_link_state(linker), __VA_ARGS__))

#define LINK_DATA(call, is_tracked)                                                               \
  CUresult call(CUlinkState link, CUjitInputType type, void *data, size_t size, const char *name, \
                unsigned count, CUjit_option *keys, void **values) {                              \
    struct linker *linker = (struct linker *)link;                                                \
    struct jit_options jit = {count, keys, values};                                               \
    if (!is_tracked || !size || !can_store_options(jit)) stop_tracking_linker(linker);            \
    TRY(FORWARD_TO_LINKER(call, type, data, size, name, count, keys, values));                    \
    record_linker_input(linker, type, data, size, name, jit);                                     \
    return record_link_provenance(data, NULL), CUDA_SUCCESS;                                      \
  }

#define LINK_FILE(call)                                                                  \
  CUresult call(CUlinkState link, CUjitInputType type, const char *path, unsigned count, \
                CUjit_option *keys, void **values) {                                     \
    struct linker *linker = (struct linker *)link;                                       \
    stop_tracking_linker(linker);                                                        \
    TRY(FORWARD_TO_LINKER(call, type, path, count, keys, values));                       \
    return record_link_provenance(NULL, path), CUDA_SUCCESS;                             \
  }

LINK_CREATE(cuLinkCreate, false)
LINK_CREATE(cuLinkCreate_v2, true)
LINK_DATA(cuLinkAddData, false)
LINK_DATA(cuLinkAddData_v2, true)
LINK_FILE(cuLinkAddFile)
LINK_FILE(cuLinkAddFile_v2)

static CUresult complete_link(struct instance *instance, struct linker *linker, void **image,
                              size_t *size) {
  size_t image_size = 0;
  TRY(migrate_linker(instance, linker));
  TRY(pass_cuLinkComplete(instance, get_link_state(linker), image, &image_size));
  if (size) *size = image_size;
  return image ? retain_linker_output(linker, image, image_size) : CUDA_SUCCESS;
}

CUresult cuLinkComplete(CUlinkState link, void **image, size_t *size) {
  return FORWARD(complete_link(instance, (struct linker *)link, image, size));
}

CUresult cuLinkDestroy(CUlinkState link) {
  TRY(FORWARD(destroy_link_state(instance, (struct linker *)link)));
  return free_linker((struct linker *)link), CUDA_SUCCESS;
}
