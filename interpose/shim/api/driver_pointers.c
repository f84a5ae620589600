// Calls that return a pointer into the driver's own memory, which an unloaded instance loses.
#include "base/driver.gen.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "objects/pass.gen.h"

// `first_instance` is never unloaded, and answers these after a fault too.
CUresult cuGetErrorName(CUresult error, const char **name) {
  load_first_instance();
  return first_instance.driver.cuGetErrorName(error, name);
}

CUresult cuGetErrorString(CUresult error, const char **description) {
  load_first_instance();
  return first_instance.driver.cuGetErrorString(error, description);
}

static CUresult get_kernel_node_parameters(struct instance *instance, CUgraphNode node,
                                           CUDA_KERNEL_NODE_PARAMS *parameters) {
  TRY(pass_cuGraphKernelNodeGetParams_v2(instance, node, parameters));
  instance->has_shared_pointers = true;
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *parameters) {
  return FORWARD(get_kernel_node_parameters(instance, node, parameters));
}
