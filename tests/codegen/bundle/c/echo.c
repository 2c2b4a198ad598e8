/* A runtime that gives each input back, after a pause that its first value sets.
 *
 * TYPE is the outputs' npu_type, SCALE and ZERO_POINT are theirs too, and with LANES those of rank
 * 4 lie in blocks of so many channels. LOG is a line to print at each run.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime.h"

static double setting(const char *name, double usual)
{
    return getenv(name) ? atof(getenv(name)) : usual;
}

static int open_context(npu_context *context)
{
    context->own = context;
    fprintf(stderr, "core %d\n", context->core);
    for (int i = 0; i < context->part->output_count; i++) {
        const npu_tensor *tensor = &context->part->outputs[i].tensor;
        npu_view view = npu_plain_view(NULL, (npu_type)setting("TYPE", NPU_FLOAT32));
        size_t lanes = (size_t)setting("LANES", 0), count = tensor->count;
        view.scale = (float)setting("SCALE", 1);
        view.zero_point = (int)setting("ZERO_POINT", 0);
        if (lanes && tensor->rank == 4) {
            size_t row = (size_t)(tensor->shape[3] + 3) * lanes, block = row * tensor->shape[2];
            count = (tensor->shape[1] / lanes + 1) * block;
            size_t steps[] = {count, block, row, lanes};
            for (int axis = 0; axis < 4; axis++)
                view.sizes[axis] = (size_t)tensor->shape[axis];
            memcpy(view.steps, steps, sizeof steps);
            view.is_strided = view.lane_axis = 1;
            view.lanes = lanes;
        }
        /* The padding holds large numbers, which no decoder may read. */
        view.data = memset(malloc(count * 8), 0x77, count * 8);
        context->outputs[i] = view;
        context->inputs[i] = npu_plain_view(calloc(tensor->count, 4), NPU_FLOAT32);
    }
    return 0;
}

static int run(npu_context *context)
{
    struct timespec pause = {0, (long)(setting("PAUSE", 0) * npu_value(context->inputs, 0))};
    nanosleep(&pause, NULL);
    if (getenv("LOG"))
        puts(getenv("LOG"));
    for (int i = 0; i < context->part->output_count; i++) {
        const npu_view *view = &context->outputs[i];
        for (size_t j = 0; j < context->part->outputs[i].tensor.count; j++)
            npu_store(view, npu_offset(view, j),
                      npu_value(&context->inputs[i], j) + setting("ADD", 0));
    }
    return npu_check("echo_run", (int)setting("STATUS", 0));
}

static void close_context(npu_context *context)
{
    for (int i = 0; i < context->part->output_count; i++) {
        free(context->inputs[i].data);
        free(context->outputs[i].data);
    }
}

const npu_runtime npu_vendor = {open_context, run, close_context, NULL, "E ECHO"};
