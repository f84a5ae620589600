"""Writes pass_X, which calls X in an instance with virtual handles translated to that instance's.

Handles, device numbers and the addresses of module variables can all differ after a recovery.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from interpose.header import Function, Header, Parameter

HANDLE_TYPES = {
    *("CUcontext", "CUlibrary", "CUkernel", "CUmodule", "CUfunction"),
    *("CUstream", "CUevent", "CUgraph", "CUgraphExec", "CUgraphNode", "CUmemoryPool"),
}


@dataclass
class Translation:
    """C for one parameter: statements before the call, and after its success or any result."""

    argument: str = ""  # if not the parameter itself
    before: list[str] = field(default_factory=list)
    on_success: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)


def generate_pass_function(header: Header, function: Function) -> Iterator[str]:
    translations = [
        _translate_parameter(header, function, parameter) for parameter in function.parameters
    ]
    arguments = [
        each.argument or name for each, name in zip(translations, function.arguments, strict=True)
    ]
    declarations = ", ".join(["struct instance *instance", *function.declarations])
    yield f"static inline CUresult pass_{function.name}({declarations}) {{"
    yield "  if (!instance->translates_handles)"
    yield f"    return instance->driver.{function.name}({', '.join(function.arguments)});"
    yield from (f"  {line}" for each in translations for line in each.before)
    yield f"  CUresult driver_result = instance->driver.{function.name}({', '.join(arguments)});"
    yield from (
        f"  if (!driver_result) {line}" for each in translations for line in each.on_success
    )
    yield from (f"  {line}" for each in translations for line in each.after)
    yield "  return driver_result;"
    yield "}"


def _translate_parameter(header: Header, function: Function, parameter: Parameter) -> Translation:
    name, type_name = parameter.name, parameter.type
    if not parameter.pointer_depth:
        converters = {
            "CUdevice": "swap_device(instance, ",
            "CUdeviceptr": "translate_address(instance, ",
        }
        converter = "TO_DRIVER_HANDLE(" if type_name in HANDLE_TYPES else converters.get(type_name)
        return Translation(f"{converter}{name})" if converter else "")
    if name == "extra":
        return Translation(before=[_generate_parameter_translation("f", "")])
    if type_name == "CUdevice" and function.name != "cuDeviceGet":  # which returns its ordinal
        return Translation(on_success=[f"if ({name}) *{name} = swap_device(instance, *{name});"])
    if type_name == "CUgraphNode" and not name.startswith("ph"):  # an array
        is_input = parameter.pointer_depth == 1 and (
            parameter.is_const or "UpdateCapture" in function.name
        )
        return _translate_nodes(name) if is_input else Translation()
    if "Enumerate" in function.name:  # an array, which `record_enumeration` translates
        return Translation()
    if length := _get_operand_array_length(function, parameter):
        return _translate_operands(parameter, length)
    if type_name in HANDLE_TYPES:
        return Translation(on_success=[f"if ({name}) *{name} = TO_VIRTUAL_HANDLE(*{name});"])
    fields = header.structs.get(type_name, ()) if parameter.pointer_depth == 1 else ()
    if parameter.is_const and any(each.name == "location" for each in fields):
        return _translate_locations(parameter, "count" if "count" in function.arguments else "1")
    return _translate_struct(parameter, fields, is_input="GetParams" not in function.name)


def _generate_parameter_translation(function: str, owner: str) -> str:
    arguments = f"&{owner}kernelParams, &{owner}extra, alloca(sizeof(struct translated_launch))"
    return f"if (exposed_variable_count) translate_parameters(instance, {function}, {arguments});"


def _translate_nodes(array: str) -> Translation:
    size = "numDependencies * sizeof(void *)"
    return Translation(
        before=[
            f"if ({array}) {array} = memcpy(alloca({size}), {array}, {size});",
            f"if ({array})",
            f"  translate_to_driver_handles(instance, (void **){array}, numDependencies);",
        ]
    )


def _get_operand_array_length(function: Function, parameter: Parameter) -> str:
    """A C expression if `parameter` is an array that holds device addresses, else empty."""
    if parameter.type == "CUDA_MEMCPY3D_BATCH_OP":
        return "numOps" if "numOps" in function.arguments else "1"
    is_copy_operand = parameter.type == "CUdeviceptr" and "MemcpyBatch" in function.name
    return "count" if is_copy_operand or parameter.type == "CUstreamBatchMemOpParams" else ""


def _translate_operands(parameter: Parameter, length: str) -> Translation:
    name, copy = parameter.name, f"{parameter.name}_copy"
    return Translation(
        f"{copy} ?: {name}",
        [
            f"__attribute__((cleanup(free_translated_copy))) void *{copy} = NULL;",
            f"if (!copy_and_translate(instance, {name}, {length} * sizeof *{name}, &{copy}))",
            "  return CUDA_ERROR_OUT_OF_MEMORY;",
        ],
    )


def _translate_locations(parameter: Parameter, count: str) -> Translation:
    name, size = parameter.name, f"{count} * sizeof *{parameter.name}"
    return Translation(
        "locations",
        [
            f"{parameter.type} *locations =",
            f"    {name} ? memcpy(alloca({size}), {name}, {size}) : NULL;",
            f"for (size_t i = 0; locations && i < {count}; i++)",
            "  swap_location(instance, &locations[i].location);",
        ],
    )


def _translate_struct(
    parameter: Parameter, fields: tuple[Parameter, ...], *, is_input: bool
) -> Translation:
    """The driver gets a copy. A non-const one is copied back, even after a failure."""
    name, copy = parameter.name, f"{parameter.name}_copy"
    handles = [each.name for each in fields if each.type in HANDLE_TYPES and not each.pointer_depth]
    to_driver = [f"{copy}.{each} = TO_DRIVER_HANDLE({copy}.{each});" for each in handles]
    to_virtual = [f"{copy}.{each} = TO_VIRTUAL_HANDLE({copy}.{each});" for each in handles]
    if parameter.type == "CUgraphNodeParams":
        to_driver = [f"translate_node_handles(instance, &{copy}, get_driver_handle);"]
        to_virtual = [f"translate_node_handles(instance, &{copy}, get_virtual_handle);"]
    if not to_driver:
        return Translation()
    if any(each.name == "extra" for each in fields):
        kernel = f"{copy}.func ?: (CUfunction){copy}.kern" if "kern" in handles else f"{copy}.func"
        to_driver.insert(0, _generate_parameter_translation(kernel, f"{copy}."))
    before = [f"{copy} = *{name};", *(to_driver if is_input else [])]
    after = [] if parameter.is_const else [*to_virtual, f"*{name} = {copy};"]
    guard = f"if ({name}{'' if is_input else ' && !driver_result'}) "
    return Translation(
        f"{name} ? &{copy} : NULL",
        [f"{parameter.type} {copy};", *(f"if ({name}) {line}" for line in before)],
        after=[guard + line for line in after],
    )
