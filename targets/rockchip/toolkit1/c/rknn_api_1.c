/* Toolkit 1.x's librknn_api, through its copying calls, as its API guide 1.7.5 has them.
 *
 * The runtime normalises, quantises and transposes the inputs. Outputs come in their stored type.
 * Neither a board nor that library has run this.
 */
#include "rknn_api_1.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

static rk_calls api;
static const npu_call CALLS[] = {
    NPU_CALL(api, rknn_init),
    NPU_CALL(api, rknn_destroy),
    NPU_CALL(api, rknn_query),
    NPU_CALL(api, rknn_inputs_set),
    NPU_CALL(api, rknn_run),
    NPU_CALL(api, rknn_outputs_get),
    NPU_CALL(api, rknn_outputs_release),
    {0},
};

typedef struct {
    rk_context handle;
    int is_loaded;
    uint8_t *file;
    rk_input *inputs;
    rk_output *outputs;
} session;

static int query(const session *own, int what, void *answer, size_t size)
{
    return npu_check("rknn_query", api.rknn_query(own->handle, what, answer, (uint32_t)size));
}

static int add_input(npu_context *context, int index)
{
    session *own = context->own;
    const npu_port *port = &context->part->inputs[index];
    npu_view *view = &context->inputs[index];
    rk_tensor_attr form = {.index = (uint32_t)index};
    if (query(own, RK_QUERY_INPUT_ATTR, &form, sizeof form))
        return -1;
    if (form.n_elems != port->tensor.count)
        return npu_mismatch(context, port);
    int is_bytes = port->is_picture && port->runtime_normalizes && !context->takes_floats;
    *view = npu_plain_view(NULL, is_bytes ? NPU_UINT8 : NPU_FLOAT32);
    view->normalizes = port->runtime_normalizes;
    if (port->is_transposed) {
        const int *shape = port->tensor.shape;
        size_t channels = (size_t)shape[1], row = (size_t)shape[3] * channels;
        const size_t steps[] = {(size_t)shape[2] * row, 1, row, channels};
        for (int axis = 0; axis < 4; axis++) {
            view->sizes[axis] = (size_t)shape[axis];
            view->steps[axis] = steps[axis];
        }
        view->is_strided = 1;
        view->lane_axis = -1;
    }
    size_t size = port->tensor.count * npu_type_size(view->type);
    own->inputs[index] = (rk_input){.index = form.index,
                                    .buf = npu_allocate(size, 1),
                                    .size = (uint32_t)size,
                                    .type = is_bytes ? RK_TENSOR_UINT8 : RK_TENSOR_FLOAT32,
                                    .fmt = port->tensor.rank == 4 ? RK_TENSOR_NHWC : form.fmt};
    return (view->data = own->inputs[index].buf) ? 0 : -1;
}

static int add_output(npu_context *context, int index)
{
    static const npu_type TYPES[] = {NPU_FLOAT32, NPU_FLOAT16, NPU_INT8, NPU_UINT8, NPU_INT16};
    session *own = context->own;
    const npu_port *port = &context->part->outputs[index];
    npu_view *view = &context->outputs[index];
    rk_tensor_attr form = {.index = (uint32_t)index};
    if (query(own, RK_QUERY_OUTPUT_ATTR, &form, sizeof form))
        return -1;
    if (form.n_elems != port->tensor.count || (unsigned)form.type > RK_TENSOR_INT16)
        return npu_mismatch(context, port);
    *view = npu_plain_view(NULL, TYPES[form.type]);
    if (form.qnt_type == RK_TENSOR_QNT_DFP) {
        view->scale = ldexpf(1, -form.fl);
    } else if (form.qnt_type == RK_TENSOR_QNT_AFFINE_ASYMMETRIC) {
        view->scale = form.scale;
        view->zero_point = (int)form.zp;
    }
    size_t size = port->tensor.count * npu_type_size(view->type);
    own->outputs[index] = (rk_output){.is_prealloc = 1,
                                      .index = form.index,
                                      .buf = npu_allocate(size, 1),
                                      .size = (uint32_t)size};
    return (view->data = own->outputs[index].buf) ? 0 : -1;
}

static int open_context(npu_context *context)
{
    const npu_part *part = context->part;
    session *own;
    size_t size;
    if (npu_find_calls(context->library, CALLS) ||
        !(context->own = own = npu_allocate(1, sizeof *own)) ||
        !(own->inputs = npu_allocate((size_t)part->input_count, sizeof(rk_input))) ||
        !(own->outputs = npu_allocate((size_t)part->output_count, sizeof(rk_output))) ||
        !(own->file = npu_read_file(context->path, &size)))
        return -1;
    uint32_t flags = context->times_layers ? RK_FLAG_COLLECT_PERF_MASK : 0;
    if (npu_check("rknn_init", api.rknn_init(&own->handle, own->file, (uint32_t)size, flags)))
        return -1;
    own->is_loaded = 1;

    rk_input_output_num counts = {0};
    rk_sdk_version version = {0};
    if (query(own, RK_QUERY_IN_OUT_NUM, &counts, sizeof counts) ||
        npu_check_counts(context, (int)counts.n_input, (int)counts.n_output) ||
        query(own, RK_QUERY_SDK_VERSION, &version, sizeof version))
        return -1;
    snprintf(context->version, sizeof context->version, "%.55s, driver %.55s", version.api_version,
             version.drv_version);
    for (int i = 0; i < part->input_count; i++)
        if (add_input(context, i))
            return -1;
    for (int i = 0; i < part->output_count; i++)
        if (add_output(context, i))
            return -1;
    return 0;
}

static int run(npu_context *context)
{
    const session *own = context->own;
    uint32_t inputs = (uint32_t)context->part->input_count;
    uint32_t outputs = (uint32_t)context->part->output_count;
    if (npu_check("rknn_inputs_set", api.rknn_inputs_set(own->handle, inputs, own->inputs)) ||
        npu_check("rknn_run", api.rknn_run(own->handle, NULL)) ||
        npu_check("rknn_outputs_get",
                  api.rknn_outputs_get(own->handle, outputs, own->outputs, NULL)))
        return -1;
    /* It leaves buffers that are the caller's as they are. */
    return npu_check("rknn_outputs_release",
                     api.rknn_outputs_release(own->handle, outputs, own->outputs));
}

static void close_context(npu_context *context)
{
    session *own = context->own;
    if (own->is_loaded)
        api.rknn_destroy(own->handle);
    for (int i = 0; i < context->part->input_count; i++)
        free(context->inputs[i].data);
    for (int i = 0; i < context->part->output_count; i++)
        free(context->outputs[i].data);
    free(own->inputs);
    free(own->outputs);
    free(own->file);
    free(own);
}

static const char *layer_table(npu_context *context)
{
    rk_perf_detail table = {0};
    return query(context->own, RK_QUERY_PERF_DETAIL, &table, sizeof table) ? NULL : table.perf_data;
}

const npu_runtime npu_vendor = {open_context, run, close_context, layer_table, "E "};
