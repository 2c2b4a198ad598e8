/* librknnrt and librknnmrt, through the zero-copy calls that both have.
 *
 * Every tensor is bound in the NPU's own type and layout, so the runtime converts nothing but a
 * picture's bytes. No board has run this.
 */
#include "rknnrt.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

static rk_calls api;
static const npu_call CALLS[] = {
    NPU_CALL(api, rknn_init),
    NPU_CALL(api, rknn_destroy),
    NPU_CALL(api, rknn_query),
    NPU_CALL(api, rknn_create_mem),
    NPU_CALL(api, rknn_destroy_mem),
    NPU_CALL(api, rknn_set_io_mem),
    NPU_CALL(api, rknn_run),
    NPU_OPTIONAL_CALL(api, rknn_set_core_mask),
    NPU_OPTIONAL_CALL(api, rknn_set_input_shapes),
    {0},
};

typedef struct {
    rk_context handle;
    int is_loaded, is_mini, memory_count;
    rk_tensor_mem *memories[];
} session;

static int query(const session *own, int what, void *answer, size_t size)
{
    return npu_check("rknn_query", api.rknn_query(own->handle, what, answer, (uint32_t)size));
}

static int read_type(const rk_tensor_attr *form, npu_view *view)
{
    static const npu_type TYPES[] = {NPU_FLOAT32, NPU_FLOAT16, NPU_INT8,   NPU_UINT8, NPU_INT16,
                                     NPU_UINT16,  NPU_INT32,   NPU_UINT32, NPU_INT64, NPU_UINT8};
    if ((unsigned)form->type > RK_TENSOR_BOOL && form->type != RK_TENSOR_BFLOAT16)
        return -1;
    *view =
        npu_plain_view(NULL, form->type == RK_TENSOR_BFLOAT16 ? NPU_BFLOAT16 : TYPES[form->type]);
    if (form->type == RK_TENSOR_BOOL)
        return 0;
    if (form->qnt_type == RK_TENSOR_QNT_DFP) {
        view->scale = ldexpf(1, -form->fl);
    } else if (form->qnt_type == RK_TENSOR_QNT_AFFINE_ASYMMETRIC && form->scale > 0) {
        view->scale = form->scale;
        view->zero_point = form->zp;
    }
    return 0;
}

/* Only a tensor of rank 4 has a layout of the NPU's. Its rows may be padded. Or they follow each
 * other as one long row, which is padded: 5x7 is then reported as 1x36. */
static int read_layout(const rk_tensor_attr *form, const npu_port *port, int is_input,
                       npu_view *view)
{
    if (port->tensor.rank != 4)
        return form->n_elems == port->tensor.count ? 0 : -1;
    static const int FIRST[] = {0, 1, 2, 3}, LAST[] = {0, 3, 1, 2};
    const int *axis = is_input && !port->is_transposed ? LAST : FIRST; /* Of N, C, H and W. */
    const int *shape = port->tensor.shape, is_packed = form->fmt == RK_TENSOR_NHWC;
    const uint32_t *dims = form->dims;
    if (form->n_dims != (form->fmt == RK_TENSOR_NC1HWC2 ? 5 : 4))
        return -1;
    size_t lanes = is_packed ? dims[3] : form->n_dims == 5 ? dims[4] : 1;
    size_t blocks = is_packed ? 1 : dims[1], rows = dims[2 - is_packed], row = dims[3 - is_packed];
    size_t height = (size_t)shape[axis[2]], width = (size_t)shape[axis[3]], plane = rows * row;
    if (rows == height) {
        row = form->w_stride > row ? form->w_stride : row;
        plane = rows * row;
    } else if (rows == 1) {
        row = width;
        /* A CPU layer's NCHW is reported with that padding, but written without it. */
        plane = form->fmt == RK_TENSOR_NCHW ? height * width : plane;
    } else {
        return -1;
    }
    if (row < width || plane < height * width || blocks * lanes < (size_t)shape[axis[1]])
        return -1;
    const size_t steps[] = {blocks * plane * lanes, plane * lanes, row * lanes, lanes};
    for (int i = 0; i < 4; i++) {
        view->sizes[i] = (size_t)shape[i];
        view->steps[axis[i]] = steps[i];
    }
    view->is_strided = 1;
    view->lane_axis = axis[1];
    view->lanes = lanes;
    return 0;
}

/* Without pass_through, the runtime applies mean and std, and converts. */
static int choose_conversion(const npu_context *context, const npu_port *port, rk_tensor_attr *form)
{
    const session *own = context->own;
    int is_packed = form->fmt == RK_TENSOR_NHWC;
    /* With no mean and std, the file's are 0 and 1. */
    int can_convert = port->runtime_normalizes || (own->is_mini && !port->mean);
    if (port->is_picture && is_packed && can_convert && !context->takes_floats) {
        form->type = RK_TENSOR_UINT8;
        form->pass_through = 0;
        return 0;
    }
    /* librknnmrt refuses to pass any other type through. */
    form->pass_through =
        !own->is_mini || form->type == RK_TENSOR_INT8 || form->type == RK_TENSOR_INT16;
    int is_b_chip = own->is_mini && strchr(context->chip, 'b');
    if (is_b_chip && is_packed && form->pass_through && strncmp(context->version, "2.3.2", 5) <= 0)
        return npu_fail("On %s, librknnmrt up to 2.3.2 takes only bytes for '%s', and crashes on"
                        " anything else. Give it bytes, or try a newer runtime.",
                        context->chip, port->tensor.name);
    return 0;
}

static int bind(npu_context *context, int index, int is_input)
{
    session *own = context->own;
    const npu_port *port =
        is_input ? &context->part->inputs[index] : &context->part->outputs[index];
    npu_view *view = is_input ? &context->inputs[index] : &context->outputs[index];
    rk_tensor_attr form = {.index = (uint32_t)index};
    int what = is_input ? RK_QUERY_NATIVE_INPUT_ATTR : RK_QUERY_NATIVE_OUTPUT_ATTR;
    if (context->part->has_several_sizes)
        what = is_input ? RK_QUERY_CURRENT_NATIVE_INPUT_ATTR : RK_QUERY_CURRENT_NATIVE_OUTPUT_ATTR;
    if (query(own, what, &form, sizeof form))
        return -1;
    int native_type = form.type;
    if (is_input && choose_conversion(context, port, &form))
        return -1;
    if (read_type(&form, view) || read_layout(&form, port, is_input, view))
        return npu_mismatch(context, port);
    view->normalizes =
        is_input && !form.pass_through && (port->runtime_normalizes || form.type != native_type);
    if (view->normalizes) {
        view->scale = 1;
        view->zero_point = 0;
    }

    uint32_t size = form.size_with_stride > form.size ? form.size_with_stride : form.size;
    if ((npu_offset(view, port->tensor.count - 1) + 1) * npu_type_size(view->type) > size)
        return npu_mismatch(context, port);
    rk_tensor_mem *memory = api.rknn_create_mem(own->handle, size);
    if (memory)
        own->memories[own->memory_count++] = memory;
    if (!memory || !memory->virt_addr)
        return npu_fail("rknn_create_mem has no %u bytes for '%s'.", (unsigned)size,
                        port->tensor.name);
    view->data = memset(memory->virt_addr, 0, size);
    return npu_check("rknn_set_io_mem", api.rknn_set_io_mem(own->handle, memory, &form));
}

static int choose_size(const npu_context *context)
{
    const session *own = context->own;
    const npu_part *part = context->part;
    if (!api.rknn_set_input_shapes)
        return npu_fail("This runtime cannot load a file of several sizes. Install a newer one.");
    rk_tensor_attr *forms = npu_allocate((size_t)part->input_count, sizeof *forms);
    int status = forms ? 0 : -1;
    for (int i = 0; !status && i < part->input_count; i++) {
        static const int CHANNELS_LAST[] = {0, 2, 3, 1};
        const npu_port *port = &part->inputs[i];
        forms[i].index = (uint32_t)i;
        status = query(own, RK_QUERY_INPUT_ATTR, &forms[i], sizeof *forms);
        for (int axis = 0; axis < port->tensor.rank; axis++)
            forms[i].dims[axis] =
                (uint32_t)port->tensor.shape[port->is_transposed ? CHANNELS_LAST[axis] : axis];
    }
    if (!status)
        status =
            npu_check("rknn_set_input_shapes",
                      api.rknn_set_input_shapes(own->handle, (uint32_t)part->input_count, forms));
    free(forms);
    return status;
}

static int choose_cores(const npu_context *context)
{
    const session *own = context->own;
    if (context->core < 0 && context->cores <= 1)
        return 0; /* The runtime then picks an idle one. */
    if (!api.rknn_set_core_mask)
        return npu_fail("This runtime has no rknn_set_core_mask. Install a newer one.");
    int mask = context->core < 0 ? (1 << context->cores) - 1 : 1 << context->core;
    return npu_check("rknn_set_core_mask", api.rknn_set_core_mask(own->handle, mask));
}

static int open_context(npu_context *context)
{
    const npu_part *part = context->part;
    size_t ports = (size_t)(part->input_count + part->output_count);
    int is_mini = !strcmp(context->library, "librknnmrt.so");
    session *own;
    if (npu_find_calls(context->library, CALLS) ||
        !(context->own = own = npu_allocate(1, sizeof *own + ports * sizeof *own->memories)))
        return -1;
    own->is_mini = is_mini;
    uint32_t flags = context->times_layers && !is_mini ? RK_FLAG_COLLECT_PERF_MASK : 0;
    if (npu_check("rknn_init", api.rknn_init(&own->handle, (void *)context->path, 0, flags, NULL)))
        return -1;
    own->is_loaded = 1;

    rk_input_output_num counts = {0};
    rk_sdk_version version = {0};
    if (query(own, RK_QUERY_IN_OUT_NUM, &counts, sizeof counts) ||
        npu_check_counts(context, (int)counts.n_input, (int)counts.n_output) ||
        query(own, RK_QUERY_SDK_VERSION, &version, sizeof version) || choose_cores(context) ||
        (part->has_several_sizes && choose_size(context)))
        return -1;
    snprintf(context->version, sizeof context->version, "%.80s, driver %.20s", version.api_version,
             version.drv_version);
    for (int i = 0; i < (int)ports; i++)
        if (i < part->input_count ? bind(context, i, 1) : bind(context, i - part->input_count, 0))
            return -1;
    return 0;
}

/* It flushes and invalidates the bound memory's caches itself. */
static int run(npu_context *context)
{
    return npu_check("rknn_run", api.rknn_run(((session *)context->own)->handle, NULL));
}

static void close_context(npu_context *context)
{
    session *own = context->own;
    for (int i = 0; i < own->memory_count; i++)
        api.rknn_destroy_mem(own->handle, own->memories[i]);
    if (own->is_loaded)
        api.rknn_destroy(own->handle);
    free(own);
}

static const char *layer_table(npu_context *context)
{
    const session *own = context->own;
    rk_perf_detail table = {0};
    return own->is_mini || query(own, RK_QUERY_PERF_DETAIL, &table, sizeof table) ? NULL
                                                                                  : table.perf_data;
}

const npu_runtime npu_vendor = {open_context, run, close_context, layer_table, "E RKNN"};
