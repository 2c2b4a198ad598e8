/* cviruntime, with the tensors' own memory. It has run on the vendor's software device only. */
#define _POSIX_C_SOURCE 200809L
#include "cvirt.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "runtime.h"

static cv_calls api;
static const npu_call CALLS[] = {
    NPU_CALL(api, CVI_NN_RegisterModel), NPU_CALL(api, CVI_NN_GetInputOutputTensors),
    NPU_CALL(api, CVI_NN_TensorPtr),     NPU_CALL(api, CVI_NN_Forward),
    NPU_CALL(api, CVI_NN_CleanupModel),  {0},
};

/* The chip has one core, and all of a process's models share their scratch memory. */
static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;

typedef struct {
    void *model;
    CV_TENSOR *inputs, *outputs;
    int32_t input_count, output_count;
} session;

/* Floats are multiplied by an input's scale, and integers by an output's. */
static int add_tensor(npu_context *context, CV_TENSOR *tensor, int is_input)
{
    static const npu_type TYPES[] = {NPU_FLOAT32, NPU_INT32,  NPU_UINT32, NPU_BFLOAT16,
                                     NPU_INT16,   NPU_UINT16, NPU_INT8,   NPU_UINT8};
    npu_view *view;
    const npu_port *port = npu_port_named(context, tensor->name, is_input, &view);
    if (!port)
        return -1;
    if ((unsigned)tensor->fmt > CV_FMT_UINT8 || tensor->count != port->tensor.count ||
        tensor->aligned)
        return npu_mismatch(context, port);
    *view = npu_plain_view(api.CVI_NN_TensorPtr(tensor), TYPES[tensor->fmt]);
    if (tensor->fmt >= CV_FMT_INT8 && tensor->qscale > 0) {
        view->scale = is_input ? 1 / tensor->qscale : tensor->qscale;
        view->zero_point = tensor->zero_point;
    }
    return view->data ? 0 : npu_fail("CVI_NN_TensorPtr has no memory for '%s'.", port->tensor.name);
}

static int open_context(npu_context *context)
{
    session *own;
    struct stat file; /* The runtime aborts on one that is cut short. */
    if (stat(context->path, &file) || (size_t)file.st_size < context->part->bytes)
        return npu_fail("%s is cut short. Copy the bundle again.", context->path);
    if (npu_find_calls(context->library, CALLS) ||
        !(context->own = own = npu_allocate(1, sizeof *own)) ||
        npu_check("CVI_NN_RegisterModel", api.CVI_NN_RegisterModel(context->path, &own->model)) ||
        npu_check("CVI_NN_GetInputOutputTensors",
                  api.CVI_NN_GetInputOutputTensors(own->model, &own->inputs, &own->input_count,
                                                   &own->outputs, &own->output_count)) ||
        npu_check_counts(context, own->input_count, own->output_count))
        return -1;
    for (int i = 0; i < own->input_count; i++)
        if (add_tensor(context, &own->inputs[i], 1))
            return -1;
    for (int i = 0; i < own->output_count; i++)
        if (add_tensor(context, &own->outputs[i], 0))
            return -1;
    return 0;
}

static int run(npu_context *context)
{
    const session *own = context->own;
    pthread_mutex_lock(&running);
    int status = api.CVI_NN_Forward(own->model, own->inputs, own->input_count, own->outputs,
                                    own->output_count);
    pthread_mutex_unlock(&running);
    return npu_check("CVI_NN_Forward", status);
}

static void close_context(npu_context *context)
{
    session *own = context->own;
    if (own->model)
        api.CVI_NN_CleanupModel(own->model);
    free(own);
}

const npu_runtime npu_vendor = {open_context, run, close_context, NULL, NULL};
