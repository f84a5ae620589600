"""The one table of driver calls: what the shim does with each.

Keys are shell patterns over the symbols of cuda.h, without their per-thread suffixes. A call that
cannot be replayed, or is not here, ends protection with its name as the reason, and is then
forwarded. Only those keys may contain `*`, so that no function of a later cuda.h keeps protection
without review. Values hold C expressions, in which `{0}` is the call's first argument, `instance`
the driver instance and `stream` the stream that gets the work.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Forwarded:
    """Creates no state that a recovery needs. If `disable_if` holds, protection ends. `on_success`
    is evaluated if the call succeeds.
    """

    disable_if: str = ""
    on_success: str = ""


@dataclass(frozen=True)
class Recorded:
    """Creates or changes an object; `record` follows the driver's success. The call may wait for
    the GPU, so only `record` takes the lock.
    """

    record: str


@dataclass(frozen=True)
class Atomic:
    """Like Recorded, but `before`, the call and `record` are one step: a handle that has been
    destroyed can be reused at once by another thread. `wait` runs first, outside the lock.
    """

    record: str
    before: str = ""
    wait: str = ""


@dataclass(frozen=True)
class Journaled:
    """Submits work to a stream. `wait` runs first, outside the lock, for calls that would block.
    In a step that a fault has interrupted, `drop` replaces the call, unless it is empty.
    """

    record: str
    wait: str = ""
    drop: str = "CUDA_SUCCESS"


@dataclass(frozen=True)
class Launch:
    """Journaled ahead of the call: `record` may set `entry`, and `finish` gets the call's
    `result`. `wait` runs first, outside the lock.
    """

    record: str
    finish: str = "finish_launch(instance, stream, entry, result)"
    wait: str = ""


@dataclass(frozen=True)
class Handwritten:
    """The shim defines the whole function."""


@dataclass(frozen=True)
class EndsProtection:
    """Cannot be replayed."""


Rule = Forwarded | Recorded | Atomic | Journaled | Launch | Handwritten | EndsProtection

FORWARDED = """
    cuDriverGetVersion cuDeviceGet cuDeviceGetCount cuDeviceGetName
    cuDeviceGetUuid cuDeviceGetUuid_v2 cuDeviceGetLuid cuDeviceTotalMem cuDeviceTotalMem_v2
    cuDeviceGetAttribute cuDeviceGetProperties cuDeviceComputeCapability
    cuDeviceGetTexture1DLinearMaxWidth cuDeviceGetHostAtomicCapabilities
    cuDeviceGetP2PAtomicCapabilities cuDeviceGetExecAffinitySupport cuDeviceGetByPCIBusId
    cuDeviceGetPCIBusId cuDeviceCanAccessPeer cuDeviceGetP2PAttribute cuCoredumpGetAttribute
    cuCoredumpGetAttributeGlobal cuCtxGetCurrent cuCtxGetFlags cuCtxGetLimit cuCtxGetApiVersion
    cuCtxGetStreamPriorityRange cuCtxSynchronize cuCtxSynchronize_v2 cuCtxResetPersistingL2Cache
    cuCtxGetCacheConfig cuCtxGetSharedMemConfig
    cuOccupancyAvailableDynamicSMemPerBlock cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters
    cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags
    cuOccupancyMaxPotentialClusterSize cuTensorMapEncodeIm2col cuTensorMapEncodeIm2colWide
    cuTensorMapEncodeTiled cuTensorMapReplaceAddress cuTensorMapSetAllocationClass
    cuModuleGetLoadingMode cuModuleGetFunctionCount cuLibraryGetKernelCount cuKernelGetLibrary
    cuKernelGetAttribute cuKernelGetParamInfo cuFuncGetAttribute cuFuncGetParamInfo cuFuncIsLoaded
    cuFuncLoad cuMemHostGetDevicePointer_v2 cuMemGetAllocationGranularity cuMemGetAccess
    cuMemPoolGetAccess cuStreamGetPriority cuStreamGetFlags cuStreamGetDevice
    cuStreamGetCtx cuStreamGetCtx_v2 cuStreamGetAttribute
    cuStreamIsCapturing cuEventElapsedTime cuEventElapsedTime_v2 cuGraphUpload
    cuGraphExecGetFlags cuGraphDebugDotPrint cuGraphNodeGetType cuGraphKernelNodeGetAttribute
    cuLogsCurrent cuLogsDumpToFile cuLogsDumpToMemory cuFuncGetParamCount cuKernelGetParamCount
    cuGraphGetId cuGraphExecGetId cuGraphNodeGetLocalId cuGraphNodeGetToolsId cuMemGetLocationInfo
    cuDeviceGetFabricClusterUuid cuDeviceGetCliqueCount cuDeviceGetCliqueInfo
    cuLogicalEndpointGetLimits
"""

HANDWRITTEN = """
    cuInit cuGetProcAddress cuGetProcAddress_v2 cuGetExportTable cuDevicePrimaryCtxRetain
    cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxReset
    cuDevicePrimaryCtxReset_v2 cuCtxSetCurrent cuCtxPushCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent
    cuCtxPopCurrent_v2 cuCtxGetId cuThreadExchangeStreamCaptureMode cuCtxGetDevice cuCtxGetDevice_v2
    cuDevicePrimaryCtxGetState cuCtxEnablePeerAccess cuCtxDisablePeerAccess cuModuleLoad
    cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuLibraryLoadData
    cuLibraryLoadFromFile cuLinkAddData cuLinkAddData_v2 cuLinkAddFile cuLinkAddFile_v2
    cuLinkCreate cuLinkCreate_v2 cuLinkComplete cuLinkDestroy
    cuKernelSetAttribute cuMemAlloc_v2 cuMemAllocPitch_v2 cuMemFree_v2 cuMemGetInfo_v2
    cuMemGetAddressRange_v2 cuPointerGetAttribute cuPointerGetAttributes cuMemHostAlloc
    cuMemAllocHost_v2 cuMemFreeHost cuMemHostGetFlags cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemRetainAllocationHandle
    cuMemGetAllocationPropertiesFromHandle cuMemExportToShareableHandle cuMemAllocAsync
    cuMemAllocFromPoolAsync cuMemFreeAsync cuMemPoolTrimTo cuLaunchHostFunc cuStreamAddCallback
    cuIpcGetMemHandle cuIpcOpenMemHandle cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle
    cuStreamEndCapture cuGetErrorName cuGetErrorString cuGraphKernelNodeGetParams_v2
    cuLaunchHostFunc_v2 cuLogsRegisterCallback cuLogsUnregisterCallback
    cuUserObjectCreate cuUserObjectRetain cuUserObjectRelease cuGraphRetainUserObject
    cuGraphReleaseUserObject
"""


# The first versions of many calls take 32-bit addresses.
ENDS_PROTECTION = """
    cuCtxCreate* cuCtxDestroy* cuCtxAttach cuCtxDetach cuCtxGetExecAffinity cuCtxRecordEvent
    cuCtxWaitEvent cu*GreenCtx* cu*DevResource* cuDevSmResourceSplitByCount
    cuDevice*AsyncNotification cuDeviceGetNvSciSyncAttributes cuFlushGPUDirectRDMAWrites
    cuCheckpointProcess* cuCheckpointOperationComplete cuCoredumpSet* cuCoredump*Callback
    cuDevSmResourceSplit cuLogicalEndpoint* cuFabricCpyBatchAsync
    cuStreamBeginCaptureToCig cuStreamEndCaptureToCig
    cuLibraryGetManaged cuLibraryGetUnifiedFunction cuModuleGetGlobal
    cuMemAlloc cuMemAllocPitch cuMemAllocHost cuMemFree cuMemGetInfo cuMemGetAddressRange
    cuMemHostGetDevicePointer cuMemHostRegister cuPointerSetAttribute
    cuMemAllocManaged cuMemAdvise* cuMemPrefetch* cuMemDiscard* cuMemRangeGet*
    cuStreamAttachMemAsync
    cuIpc*EventHandle cuMemImportFromShareableHandle cuMemGetHandleForAddressRange cuMulticast*
    cuMemPoolExport* cuMemPoolImport* cuDeviceSetMemPool cuMem[GS]etMemPool cuMemGetDefaultMemPool
    cuArray* cuMipmappedArray* cuMemMapArrayAsync cuTex* cuSurf* cuModuleGet*Ref
    cuMemcpyAto* cuMemcpy?toA cuMemcpy?toA_v2 cuMemcpyHtoAAsync* cuMemcpy[HD]to[HD]
    cuMemcpy[HD]to[HD]Async cuMemcpy[23]D cuMemcpy[23]DAsync cuMemcpy2DUnaligned cuMemcpy3DPeer*
    cuMemBatchDecompressAsync
    cuMemsetD8 cuMemsetD16 cuMemsetD32 cuMemsetD2D8 cuMemsetD2D16 cuMemsetD2D32
    cu*External* cuGraphics*
    cuLaunch cuLaunchGrid* cuLaunchCooperativeKernelMultiDevice cuFuncSetBlockShape
    cuFuncSetSharedSize cuParamSet*
    cuGraphClone cuGraphAdd* cuGraphRemove* cuGraph*Node[A-Z]* cuGraphDestroyNode
    cuGraphGetEdges* cuGraphGetRootNodes cuGraphConditionalHandleCreate
    cuDevice*GraphMem* cuStreamUpdateCaptureDependencies*
"""


# Calls that are not only forwarded, but create no state in the current context. All others claim
# its GPU; see api/device_claim.h.
CONTEXT_FREE = frozenset(
    """
    cuDevicePrimaryCtxSetFlags cuDevicePrimaryCtxSetFlags_v2 cuLibraryGetKernel cuLibraryUnload
    cuModuleUnload cuFuncGetName cuKernelGetName cuMemHostUnregister cuMemPoolGetAttribute
    cuStreamDestroy cuStreamDestroy_v2 cuEventDestroy cuEventDestroy_v2 cuGraphDestroy
    cuGraphExecDestroy cuStreamGetCaptureInfo cuStreamGetCaptureInfo_v2 cuStreamGetCaptureInfo_v3
    cuLibraryEnumerateKernels
    """.split()  # noqa: SIM905
)


def _create_copy_rule(*, is_async: bool) -> Journaled:
    operands, async_flag = "(CUdeviceptr){0}, (CUdeviceptr){1}", str(is_async).lower()
    stream = "{3}" if is_async else "NULL"
    return Journaled(
        f"record_or_capture_copy(instance, stream, {operands}, {{2}}, {async_flag})",
        f"wait_before_copy({stream}, {operands}, {async_flag})",
        "drop_copy((CUdeviceptr){0}, {2})",
    )


def _create_strided_rule(dimensions: int, *, is_async: bool) -> Journaled:
    async_flag, stream = str(is_async).lower(), "{1}" if is_async else "NULL"
    return Journaled(
        f"record_copy_{dimensions}d(instance, stream, {{0}}, {async_flag})",
        f"wait_before_copy_{dimensions}d({stream}, {{0}}, {async_flag})",
    )


def _create_batch_rule(fields: str, stream: str) -> Journaled:
    batch = "&(struct copy_batch){{" + fields + "}}"
    return Journaled(
        f"record_batch(instance, stream, {batch})", f"wait_before_batch({stream}, {batch})"
    )


def _create_memory_operation_rule(operations: str, count: str) -> Launch:
    return Launch(
        f"record_memory_operations(instance, stream, {operations}, {count}, &entry)",
        f"finish_memory_operations(instance, stream, {operations}, {count}, entry, result)",
    )


def _create_word_rule(action: str, bits: int) -> Launch:
    operation = f"CU_STREAM_MEM_OP_{action.upper()}_VALUE_{bits}"
    fields = operation + ", {1}, .value64 = {2}, .flags = {3}"
    return _create_memory_operation_rule(
        "&(memory_operation){{.waitValue = {{" + fields + "}}}}", "1"
    )


def _create_launch_rule(attributes: str, extra: str) -> Launch:
    config = "&(CUlaunchConfig){{{1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, " + attributes + "}}"
    return Launch(f"record_launch(instance, stream, &{{0}}, {config}, {{9}}, {extra}, &entry)")


_COOPERATIVE_ATTRIBUTE = (
    "&(CUlaunchAttribute){{.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1}}"
)
_BATCH_FIELDS = "{3}, NULL, {0}, {1}, {2}, {4}, {5}, {6}"
_BATCH_3D_FIELDS = ".count = {0}, .operations = {1}"
_DISABLE_FOR_EXISTING_GRAPH = 'disable_protection("the program captures into an existing graph")'

CALLS: dict[str, Rule] = {
    **dict.fromkeys(FORWARDED.split(), Forwarded()),
    **dict.fromkeys(HANDWRITTEN.split(), Handwritten()),
    **dict.fromkeys(ENDS_PROTECTION.split(), EndsProtection()),
    # The context.
    "cuCtxSetLimit": Recorded("record_context_limit({0}, {1})"),
    "cuCtxSetCacheConfig": Recorded("record_context_cache_config({0})"),
    "cuCtxSetSharedMemConfig": Recorded("record_context_bank_config({0})"),
    "cuCtxSetFlags": Recorded("record_context_flags(primary_context.device, {0})"),
    **dict.fromkeys(
        ["cuDevicePrimaryCtxSetFlags", "cuDevicePrimaryCtxSetFlags_v2"],
        Recorded("record_context_flags({0}, {1})"),
    ),
    # Code.
    "cuModuleUnload": Atomic("record_module_unload({0})", wait="wait_before_release()"),
    "cuLibraryUnload": Atomic("record_module_unload({0})", wait="wait_before_release()"),
    "cuModuleGetFunction": Recorded("record_function(instance, *{0}, {1}, {2})"),
    "cuLibraryGetKernel": Recorded("record_kernel(instance, *{0}, {1}, {2})"),
    "cuLibraryEnumerateKernels": Recorded(
        "record_enumeration(instance, (void **){0}, {1}, {2}, true)"
    ),
    "cuModuleEnumerateFunctions": Recorded(
        "record_enumeration(instance, (void **){0}, {1}, {2}, false)"
    ),
    "cuFuncGetModule": Recorded("record_function_module(instance, *{0}, {1})"),
    "cuKernelGetFunction": Recorded("record_kernel_function(instance, *{0}, {1})"),
    "cuLibraryGetModule": Recorded("record_library_module(instance, *{0}, {1})"),
    "cuModuleGetGlobal_v2": Recorded("record_module_global(instance, {0}, {2}, {3})"),
    "cuLibraryGetGlobal": Recorded("record_module_global(instance, {0}, {2}, {3})"),
    **dict.fromkeys(
        ["cuFuncGetName", "cuKernelGetName"], Recorded("substitute_stored_symbol({0}, {1})")
    ),
    "cuFuncSetAttribute": Recorded("record_function_attribute({0}, {1}, {2})"),
    **dict.fromkeys(
        ["cuFuncSetCacheConfig", "cuKernelSetCacheConfig"],
        Recorded("record_cache_config({0}, {1})"),
    ),
    "cuFuncSetSharedMemConfig": Recorded("record_bank_config({0}, {1})"),
    # Memory.
    "cuMemSetAccess": Forwarded(disable_if="!is_default_access({2}, {3})"),
    "cuMemPoolSetAccess": Recorded("record_pool_access(instance, {1}, {2})"),
    "cuDeviceGetDefaultMemPool": Recorded("record_pool(instance, *{0}, {1}, NULL)"),
    "cuDeviceGetMemPool": Recorded("record_pool(instance, *{0}, {1}, NULL)"),
    "cuMemPoolCreate": Recorded("record_pool(instance, *{0}, {1}->location.id, {1})"),
    "cuMemPoolDestroy": Atomic("remove_handle({0})"),
    "cuMemPoolSetAttribute": Recorded("record_pool_attribute({0}, {1}, {2})"),
    "cuMemPoolGetAttribute": Recorded("add_pool_usage({1}, {2})"),
    "cuMemHostRegister_v2": Recorded("record_host_registration({0}, {1}, {2})"),
    "cuMemHostUnregister": Atomic("record_host_unregistration({0})", wait="wait_before_release()"),
    # Streams and events.
    "cuStreamCreate": Recorded("record_stream(instance, *{0}, {1}, 0)"),
    "cuStreamCreateWithPriority": Recorded("record_stream(instance, *{0}, {1}, {2})"),
    **dict.fromkeys(
        ["cuStreamDestroy", "cuStreamDestroy_v2"],
        Atomic(
            "remove_handle({0})",
            before="(abort_capture({0}), join_destroyed_stream(instance, {0}))",
        ),
    ),
    "cuStreamSetAttribute": Recorded("record_stream_attribute({0}, {1}, {2})"),
    "cuStreamCopyAttributes": Recorded("record_copied_attributes(instance, {0})"),
    "cuStreamGetId": Recorded("record_stream_id({0}, {1})"),
    "cuEventCreate": Recorded("record_event(instance, *{0}, {1})"),
    **dict.fromkeys(["cuEventDestroy", "cuEventDestroy_v2"], Atomic("remove_handle({0})")),
    "cuEventRecord": Journaled("record_event_record(instance, {0}, stream, 0)", drop=""),
    "cuEventRecordWithFlags": Journaled("record_event_record(instance, {0}, stream, {2})", drop=""),
    "cuStreamWaitEvent": Journaled("record_event_wait(instance, {1}, stream, {2})", drop=""),
    **dict.fromkeys(
        ["cuStreamQuery", "cuStreamSynchronize", "cuEventQuery", "cuEventSynchronize"],
        Forwarded(on_success="record_finished_work()"),
    ),
    # Work.
    "cuLaunchKernel": _create_launch_rule("NULL, 0", "{10}"),
    "cuLaunchCooperativeKernel": _create_launch_rule(_COOPERATIVE_ATTRIBUTE + ", 1", "NULL"),
    "cuLaunchKernelEx": Launch("record_launch(instance, stream, &{1}, {0}, {2}, {3}, &entry)"),
    "cuMemcpy": _create_copy_rule(is_async=False),
    "cuMemcpy[HD]to[HD]_v2": _create_copy_rule(is_async=False),
    "cuMemcpyAsync": _create_copy_rule(is_async=True),
    "cuMemcpy[HD]to[HD]Async_v2": _create_copy_rule(is_async=True),
    **{
        f"cuMemsetD{8 * width}{form}": Journaled(
            f"record_fill(stream, {{0}}, {{1}}, {width}, {{2}})"
        )
        for width in (1, 2, 4)
        for form in ("_v2", "Async")
    },
    **{
        f"cuMemsetD2D{8 * width}{form}": Journaled(
            f"record_fill_2d(stream, {{0}}, {{1}}, {{2}}, {width}, {{3}}, {{4}})"
        )
        for width in (1, 2, 4)
        for form in ("_v2", "Async")
    },
    "cuMemcpy2D_v2": _create_strided_rule(2, is_async=False),
    "cuMemcpy2DUnaligned_v2": _create_strided_rule(2, is_async=False),
    "cuMemcpy2DAsync_v2": _create_strided_rule(2, is_async=True),
    "cuMemcpy3D_v2": _create_strided_rule(3, is_async=False),
    "cuMemcpy3DAsync_v2": _create_strided_rule(3, is_async=True),
    "cuMemcpyPeer": Journaled("record_copy(instance, stream, {0}, {2}, {4}, false)"),
    "cuMemcpyPeerAsync": Journaled("record_or_capture_copy(instance, stream, {0}, {2}, {4}, true)"),
    "cuMemcpyWithAttributesAsync": Journaled(
        "record_attributed_copy(instance, stream, {0}, {1}, {2}, {3})",
        "wait_before_attributed_copy({4}, {0}, {1}, {2}, {3})",
    ),
    "cuMemcpy3DWithAttributesAsync": Journaled(
        "record_attributed_copy_3d(instance, stream, {0})",
        "wait_before_attributed_copy_3d({2}, {0})",
    ),
    "cuMemcpyBatchAsync": _create_batch_rule(_BATCH_FIELDS, "{8}"),
    "cuMemcpyBatchAsync_v2": _create_batch_rule(_BATCH_FIELDS, "{7}"),
    "cuMemcpy3DBatchAsync": _create_batch_rule(_BATCH_3D_FIELDS, "{4}"),
    "cuMemcpy3DBatchAsync_v2": _create_batch_rule(_BATCH_3D_FIELDS, "{3}"),
    **{
        f"cuStream{action}Value{bits}{version}": _create_word_rule(action, bits)
        for action in ("Wait", "Write")
        for bits in (32, 64)
        for version in ("", "_v2")
    },
    **dict.fromkeys(
        ["cuStreamBatchMemOp", "cuStreamBatchMemOp_v2"], _create_memory_operation_rule("{2}", "{1}")
    ),
    # Graphs.
    **dict.fromkeys(
        ["cuStreamBeginCapture", "cuStreamBeginCapture_v2"],
        Atomic("record_capture({0})", before="wait_before_capture()"),
    ),
    **dict.fromkeys(
        ["cuStreamBeginCaptureToGraph", "cuStreamBeginRecaptureToGraph"],
        Atomic(
            "record_capture({0})", before=f"({_DISABLE_FOR_EXISTING_GRAPH}, wait_before_capture())"
        ),
    ),
    "cuStreamGetCaptureInfo": Recorded("record_capture_info({0}, {2}, NULL, false)"),
    **dict.fromkeys(
        ["cuStreamGetCaptureInfo_v2", "cuStreamGetCaptureInfo_v3"],
        Recorded("record_capture_info({0}, {2}, {3}, {4})"),
    ),
    **dict.fromkeys(
        ["cuGraphExecUpdate", "cuGraphExecUpdate_v2"],
        Atomic("record_executable_update(instance, {0}, {1})"),
    ),
    "cuGraphGetNodes": Recorded("record_listed_nodes(instance, {0}, {1}, *{2})"),
    "cuGraphCreate": Recorded("record_empty_graph(instance, *{0})"),
    "cuGraphAddKernelNode_v2": Recorded("record_node(instance, *{0}, {1}, {2}, {3}, {4})"),
    "cuGraphAddEmptyNode": Recorded("record_node(instance, *{0}, {1}, {2}, {3}, NULL)"),
    "cuGraphKernelNodeSetParams_v2": Atomic("record_node_parameters(instance, NULL, {0}, {1})"),
    "cuGraphExecKernelNodeSetParams_v2": Atomic("record_node_parameters(instance, {0}, {1}, {2})"),
    "cuGraphInstantiate": Recorded("record_executable(instance, *{0}, {1}, 0)"),
    "cuGraphInstantiate_v2": Recorded("record_executable(instance, *{0}, {1}, 0)"),
    "cuGraphInstantiateWithFlags": Recorded("record_executable(instance, *{0}, {1}, {2})"),
    "cuGraphInstantiateWithParams": Recorded("record_executable(instance, *{0}, {1}, {2}->flags)"),
    "cuGraphLaunch": Launch(
        "record_graph_launch(instance, stream, {0}, &entry)",
        "finish_graph_launch(instance, stream, {0}, entry, result)",
        "collective_ops.wait_before_graph_launch({0})",
    ),
    "cuGraphDestroy": Atomic("remove_handle({0})"),
    "cuGraphExecDestroy": Atomic("remove_handle({0})"),
}


def find_rules(symbol: str) -> list[Rule]:
    """The rule of the exact name, else of each pattern that matches. Tests expect only one."""
    if symbol in CALLS:
        return [CALLS[symbol]]
    return list({rule for pattern, rule in CALLS.items() if fnmatchcase(symbol, pattern)})


def get_rule(symbol: str) -> Rule:
    rules = find_rules(symbol)
    return rules[0] if len(rules) == 1 else EndsProtection()
