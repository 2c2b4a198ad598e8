/* Gives two inputs of 5x7 back, normalised, in the layouts that librknnmrt 2.3.2 was seen to report.
 * No registry has the real library: bench/rockchip_runtimes.py runs that.
 */
#include <assert.h>
#include <stdlib.h>

#include "rknnrt.h"

#define FORM(format, ...)                                                                          \
    {.fmt = format, .type = RK_TENSOR_INT8, .qnt_type = 2, .zp = -3, .scale = 2, __VA_ARGS__}

static const rk_tensor_attr FORMS[] = {
    FORM(RK_TENSOR_NHWC, .n_dims = 4, .dims = {1, 5, 7, 3}, .w_stride = 16, .size = 105,
         .size_with_stride = 240),
    FORM(RK_TENSOR_NC1HWC2, .n_dims = 5, .dims = {1, 1, 5, 7, 16}, .w_stride = 7, .size = 560),
    FORM(RK_TENSOR_NC1HWC2, .n_dims = 5, .dims = {1, 1, 1, 36, 16}, .w_stride = 7, .size = 576),
    FORM(RK_TENSOR_NCHW, .n_dims = 4, .dims = {1, 3, 1, 36}, .w_stride = 7, .size = 576),
};
static int8_t *bound[4];
static int takes_bytes;

int rknn_init(rk_context *context, void *path, uint32_t size, uint32_t flags, void *more)
{
    return size;
}

int rknn_destroy(rk_context context)
{
    return 0;
}

int rknn_query(rk_context context, int what, void *answer, uint32_t size)
{
    rk_tensor_attr *form = answer;
    if (what == RK_QUERY_IN_OUT_NUM)
        *(rk_input_output_num *)answer = (rk_input_output_num){2, 2};
    if (what == RK_QUERY_NATIVE_INPUT_ATTR || what == RK_QUERY_NATIVE_OUTPUT_ATTR) {
        uint32_t place = form->index + 2 * (what == RK_QUERY_NATIVE_OUTPUT_ATTR);
        *form = FORMS[place];
        form->index = place;
    }
    return 0;
}

rk_tensor_mem *rknn_create_mem(rk_context context, uint32_t size)
{
    rk_tensor_mem *memory = calloc(1, sizeof *memory);
    memory->virt_addr = malloc(size);
    return memory;
}

int rknn_destroy_mem(rk_context context, rk_tensor_mem *memory)
{
    free(memory->virt_addr);
    free(memory);
    return 0;
}

int rknn_set_io_mem(rk_context context, rk_tensor_mem *memory, rk_tensor_attr *form)
{
    bound[form->index] = memory->virt_addr;
    takes_bytes |= form->type == RK_TENSOR_UINT8;
    assert(form->index > 1 || form->pass_through == (form->type == RK_TENSOR_INT8));
    return 0;
}

int rknn_run(rk_context context, void *more)
{
    for (int pixel = 0; pixel < 35; pixel++) {
        for (int c = 0; c < 3; c++) {
            int8_t stored = bound[0][(pixel / 7 * 16 + pixel % 7) * 3 + c];
            /* The mean is 10 * c, and the std 0.5. */
            bound[2][pixel * 16 + c] = takes_bytes ? (uint8_t)stored - 10 * c - 3 : stored;
            bound[3][c * 35 + pixel] = bound[1][pixel * 16 + c];
        }
    }
    return 0;
}
