/* Gives two inputs of 5x7 back, normalised, with the calls of Toolkit 1.x's API guide. */
#include <assert.h>

#include "rknn_api_1.h"

static rk_input *given;

int rknn_init(rk_context *context, void *bytes, uint32_t size, uint32_t flags)
{
    return 0;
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
    if (what == RK_QUERY_INPUT_ATTR || what == RK_QUERY_OUTPUT_ATTR) {
        rk_tensor_attr affine = {.type = RK_TENSOR_UINT8, .qnt_type = 2, .zp = 128, .scale = 2};
        rk_tensor_attr fixed = {.type = RK_TENSOR_INT16, .qnt_type = RK_TENSOR_QNT_DFP, .fl = 3};
        uint32_t index = form->index;
        *form = index ? fixed : affine;
        form->index = index;
        form->n_elems = 105;
    }
    return 0;
}

int rknn_inputs_set(rk_context context, uint32_t count, rk_input *inputs)
{
    given = inputs;
    return 0;
}

int rknn_run(rk_context context, void *more)
{
    return 0;
}

/* The mean is 10 * c, and the std 0.5. */
static float normalized(const rk_input *input, int index)
{
    int c = index / 35, place = index % 35 * 3 + c;
    assert(input->fmt == RK_TENSOR_NHWC && !input->pass_through);
    int is_byte = input->type == RK_TENSOR_UINT8;
    return 2 * ((is_byte ? ((uint8_t *)input->buf)[place] : ((float *)input->buf)[place]) - 10 * c);
}

int rknn_outputs_get(rk_context context, uint32_t count, rk_output *outputs, void *more)
{
    assert(outputs->is_prealloc && !outputs->want_float && outputs[1].size == 210);
    for (int i = 0; i < 105; i++) {
        ((uint8_t *)outputs[0].buf)[i] = normalized(&given[0], i) / 2 + 128;
        ((int16_t *)outputs[1].buf)[i] = normalized(&given[1], i) * 8;
    }
    return 0;
}

int rknn_outputs_release(rk_context context, uint32_t count, rk_output *outputs)
{
    return 0;
}
