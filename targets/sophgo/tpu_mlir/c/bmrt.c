/* BMRuntime. Each tensor has device memory of its own, which a SoC maps and a PCIe card copies.
 *
 * It has run on the vendor's software devices, and on no board.
 */
#include "bmrt.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

static tpu_calls api;
static const npu_call CALLS[] = {
    NPU_CALL(api, bmrt_create),
    NPU_CALL(api, bmrt_destroy),
    NPU_CALL(api, bmrt_load_bmodel),
    NPU_CALL(api, bmrt_get_network_names),
    NPU_CALL(api, bmrt_get_network_info),
    NPU_CALL(api, bmrt_launch_tensor_ex),
    NPU_CALL(api, bm_dev_request),
    NPU_CALL(api, bm_dev_free),
    NPU_CALL(api, bm_malloc_device_byte),
    NPU_CALL(api, bm_free_device),
    NPU_CALL(api, bm_mem_mmap_device_mem),
    NPU_CALL(api, bm_mem_unmap_device_mem),
    NPU_CALL(api, bm_mem_flush_device_mem),
    NPU_CALL(api, bm_mem_invalidate_device_mem),
    NPU_CALL(api, bm_memcpy_s2d_partial),
    NPU_CALL(api, bm_memcpy_d2s_partial),
    NPU_CALL(api, bm_thread_sync),
    NPU_CALL(api, bm_get_misc_info),
    NPU_CALL(api, bm_get_clk_tpu_freq),
    NPU_OPTIONAL_CALL(api, bmrt_launch_tensor_multi_cores),
    NPU_OPTIONAL_CALL(api, bm_thread_sync_from_core),
    {0},
};

enum { MOST_CORES = 8 };

typedef struct {
    const npu_port *port;
    void *data;
    unsigned bytes;
    int is_mapped;
} buffer;

typedef struct {
    void *device, *runtime;
    const tpu_net_info_t *net;
    int maps, cores[MOST_CORES], core_count;
    tpu_tensor_t *tensors; /* The inputs and then the outputs, in the file's order, as are these. */
    buffer *buffers;
    int count;
} session;

static size_t elements(const tpu_shape_t *shape)
{
    size_t count = 1;
    for (int axis = 0; axis < shape->num_dims; axis++)
        count *= (size_t)shape->dims[axis];
    return count;
}

static int allocate(session *own, tpu_tensor_t *tensor, buffer *memory, size_t room)
{
    unsigned long long address;
    unsigned size = room > memory->bytes ? (unsigned)room : memory->bytes;
    if (npu_check("bm_malloc_device_byte",
                  api.bm_malloc_device_byte(own->device, &tensor->device_mem, size)))
        return -1;
    own->count++;
    memory->is_mapped =
        own->maps && !api.bm_mem_mmap_device_mem(own->device, &tensor->device_mem, &address);
    memory->data = memory->is_mapped ? (void *)(uintptr_t)address : npu_allocate(memory->bytes, 1);
    return memory->data ? 0 : -1;
}

/* Floats are multiplied by an input's scale, and integers by an output's. */
static int add_tensor(npu_context *context, int index, int is_input)
{
    static const npu_type TYPES[] = {NPU_FLOAT32, NPU_FLOAT16, NPU_INT8,   NPU_UINT8,   NPU_INT16,
                                     NPU_UINT16,  NPU_INT32,   NPU_UINT32, NPU_BFLOAT16};
    session *own = context->own;
    const tpu_net_info_t *net = own->net;
    tpu_tensor_t *tensor = &own->tensors[own->count];
    buffer *memory = &own->buffers[own->count];
    npu_view *view;
    const npu_port *port = npu_port_named(
        context, (is_input ? net->input_names : net->output_names)[index], is_input, &view);
    if (!port)
        return -1;
    tensor->dtype = (is_input ? net->input_dtypes : net->output_dtypes)[index];
    tensor->shape = (is_input ? net->stages->input_shapes : net->stages->output_shapes)[index];
    if (context->part->has_several_sizes && port->tensor.rank) {
        tensor->shape.num_dims = port->tensor.rank;
        memcpy(tensor->shape.dims, port->tensor.shape, sizeof tensor->shape.dims);
    }
    if ((unsigned)tensor->dtype > TPU_BFLOAT16 || elements(&tensor->shape) != port->tensor.count)
        return npu_mismatch(context, port);

    *view = npu_plain_view(NULL, TYPES[tensor->dtype]);
    float scale = (is_input ? net->input_scales : net->output_scales)[index];
    if (scale > 0)
        view->scale = is_input ? 1 / scale : scale;
    view->zero_point = (is_input ? net->input_zero_point : net->output_zero_point)[index];
    memory->port = port;
    memory->bytes = (unsigned)(port->tensor.count * npu_type_size(view->type));
    if (allocate(own, tensor, memory,
                 (is_input ? net->max_input_bytes : net->max_output_bytes)[index]))
        return -1;
    view->data = memory->data;
    return 0;
}

static int open_device(npu_context *context)
{
    session *own = context->own;
    const char *number = getenv("NPU_DEVICE");
    int megahertz = 0;
    union {
        int is_soc;
        long long room[64];
    } facts = {1};
    if (npu_check("bm_dev_request", api.bm_dev_request(&own->device, number ? atoi(number) : 0))) {
        own->device = NULL;
        return -1;
    }
    own->maps = !api.bm_get_misc_info(own->device, &facts) && facts.is_soc && !getenv("NPU_COPY");
    if (!api.bm_get_clk_tpu_freq(own->device, &megahertz))
        context->megahertz = megahertz;

    /* A file for several cores takes them all, so a pool cannot give it one. */
    own->core_count = context->cores > 1 ? context->cores : context->core >= 0;
    for (int i = 0; i < own->core_count; i++)
        own->cores[i] = context->cores > 1 ? i : context->core;
    if (own->core_count && !(api.bmrt_launch_tensor_multi_cores && api.bm_thread_sync_from_core))
        return npu_fail("This BMRuntime cannot choose cores. Install a newer libsophon.");
    return (own->runtime = api.bmrt_create(own->device)) ? 0 : npu_fail("bmrt_create failed.");
}

static int open_context(npu_context *context)
{
    const npu_part *part = context->part;
    size_t ports = (size_t)(part->input_count + part->output_count);
    const char **names = NULL;
    session *own;
    if (npu_find_calls(context->library, CALLS) ||
        !(context->own = own = npu_allocate(1, sizeof *own)) ||
        !(own->tensors = npu_allocate(ports, sizeof(tpu_tensor_t))) ||
        !(own->buffers = npu_allocate(ports, sizeof(buffer))) || open_device(context))
        return -1;
    if (!api.bmrt_load_bmodel(own->runtime, context->path))
        return npu_fail("bmrt_load_bmodel cannot load %s.", context->path);
    api.bmrt_get_network_names(own->runtime, &names);
    own->net = names ? api.bmrt_get_network_info(own->runtime, names[0]) : NULL;
    free(names);
    if (!own->net)
        return npu_fail("bmrt_get_network_info finds no network in %s.", context->path);
    if (npu_check_counts(context, own->net->input_num, own->net->output_num))
        return -1;
    for (int i = 0; i < (int)ports; i++)
        if (add_tensor(context, i < part->input_count ? i : i - part->input_count,
                       i < part->input_count))
            return -1;
    return 0;
}

static int send(const session *own, int index)
{
    tpu_device_mem_t *target = &own->tensors[index].device_mem;
    const buffer *memory = &own->buffers[index];
    if (memory->is_mapped)
        return npu_check("bm_mem_flush_device_mem",
                         api.bm_mem_flush_device_mem(own->device, target));
    return npu_check("bm_memcpy_s2d_partial",
                     api.bm_memcpy_s2d_partial(own->device, *target, memory->data, memory->bytes));
}

static int receive(const session *own, int index)
{
    tpu_device_mem_t *source = &own->tensors[index].device_mem;
    const buffer *memory = &own->buffers[index];
    if (elements(&own->tensors[index].shape) != memory->port->tensor.count)
        return npu_fail("The runtime gave '%s' another shape.", memory->port->tensor.name);
    if (memory->is_mapped)
        return npu_check("bm_mem_invalidate_device_mem",
                         api.bm_mem_invalidate_device_mem(own->device, source));
    return npu_check("bm_memcpy_d2s_partial",
                     api.bm_memcpy_d2s_partial(own->device, memory->data, *source, memory->bytes));
}

static int launch(const session *own)
{
    const tpu_net_info_t *net = own->net;
    tpu_tensor_t *inputs = own->tensors, *outputs = inputs + net->input_num;
    if (!own->core_count) {
        if (!api.bmrt_launch_tensor_ex(own->runtime, net->name, inputs, net->input_num, outputs,
                                       net->output_num, true, false))
            return npu_fail("bmrt_launch_tensor_ex failed.");
        return npu_check("bm_thread_sync", api.bm_thread_sync(own->device));
    }
    if (!api.bmrt_launch_tensor_multi_cores(own->runtime, net->name, inputs, net->input_num,
                                            outputs, net->output_num, true, false, own->cores,
                                            own->core_count))
        return npu_fail("bmrt_launch_tensor_multi_cores failed.");
    for (int i = 0; i < own->core_count; i++)
        if (npu_check("bm_thread_sync_from_core",
                      api.bm_thread_sync_from_core(own->device, own->cores[i])))
            return -1;
    return 0;
}

static int run(npu_context *context)
{
    const session *own = context->own;
    for (int i = 0; i < own->net->input_num; i++)
        if (send(own, i))
            return -1;
    if (launch(own))
        return -1;
    for (int i = own->net->input_num; i < own->count; i++)
        if (receive(own, i))
            return -1;
    return 0;
}

static void close_context(npu_context *context)
{
    session *own = context->own;
    for (int i = 0; i < own->count; i++) {
        tpu_device_mem_t memory = own->tensors[i].device_mem;
        if (own->buffers[i].is_mapped)
            api.bm_mem_unmap_device_mem(own->device, own->buffers[i].data, (int)memory.size);
        else
            free(own->buffers[i].data);
        api.bm_free_device(own->device, memory);
    }
    if (own->runtime)
        api.bmrt_destroy(own->runtime);
    if (own->device)
        api.bm_dev_free(own->device);
    free(own->tensors);
    free(own->buffers);
    free(own);
}

const npu_runtime npu_vendor = {open_context, run, close_context, NULL, NULL};
