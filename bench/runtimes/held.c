/* A runtime that computes nothing: it takes a picture's bytes as NHWC, as Rockchip's does, and its
 * outputs are floats that the caller writes.
 */
#include <stdlib.h>

#include "model.h"

static int open_context(npu_context *context)
{
    const npu_tensor *picture = &context->part->inputs->tensor;
    const size_t height = (size_t)picture->shape[2], width = (size_t)picture->shape[3];
    context->inputs[0] = (npu_view){.data = malloc(picture->count),
                                    .type = NPU_UINT8,
                                    .scale = 1,
                                    .normalizes = 1,
                                    .is_strided = 1,
                                    .lane_axis = -1,
                                    .sizes = {1, 3, height, width},
                                    .steps = {0, 1, 3 * width, 3}};
    for (int i = 0; i < context->part->output_count; i++) {
        size_t count = context->part->outputs[i].tensor.count;
        context->outputs[i] = npu_plain_view(calloc(count, sizeof(float)), NPU_FLOAT32);
    }
    return 0;
}

static int run(npu_context *context)
{
    return !context;
}

void *held_input(npu_model *model)
{
    return model->context.inputs->data;
}

void *held_output(npu_model *model, int index)
{
    return model->context.outputs[index].data;
}

const npu_runtime npu_vendor = {open_context, run, NULL, NULL, NULL};
