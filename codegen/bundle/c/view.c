/* Reading and writing single elements of a runtime's tensors. */
#include "view.h"

#include <math.h>
#include <string.h>

size_t npu_type_size(npu_type type)
{
    switch (type) {
    case NPU_INT8:
    case NPU_UINT8: return 1;
    case NPU_FLOAT16:
    case NPU_BFLOAT16:
    case NPU_INT16:
    case NPU_UINT16: return 2;
    case NPU_FLOAT64:
    case NPU_INT64: return 8;
    default: return 4;
    }
}

npu_view npu_plain_view(void *data, npu_type type)
{
    npu_view view = {.data = data, .type = type, .scale = 1};
    return view;
}

size_t npu_offset(const npu_view *view, size_t index)
{
    if (!view->is_strided)
        return index;
    size_t offset = 0;
    for (int axis = 3; axis >= 0; axis--) {
        size_t place = index % view->sizes[axis];
        index /= view->sizes[axis];
        if (axis == view->lane_axis)
            offset += place / view->lanes * view->steps[axis] + place % view->lanes;
        else
            offset += place * view->steps[axis];
    }
    return offset;
}

static float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float from_half(uint32_t half)
{
    uint32_t sign = (half & 0x8000) << 16, size = half & 0x7fff;
    if (size >= 0x7c00) /* Infinite, or not a number. */
        return float_of_bits(sign | 0x7f800000 | size << 13);
    if (size < 0x400)
        return float_of_bits(sign | bits_of_float((float)size * 0x1p-24f));
    return float_of_bits(sign | (size + 0x1c000) << 13);
}

/* Drops the lowest bits, and rounds a tie to even. */
static uint32_t shortened(uint32_t bits, int dropped)
{
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static uint16_t to_half(float value)
{
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000;
    float size = fabsf(value);
    if (!(size < 65520))
        return (uint16_t)(sign | (isnan(size) ? 0x7e00 : 0x7c00));
    if (size < 0x1p-14f)
        return (uint16_t)(sign | (uint32_t)rintf(size * 0x1p24f));
    return (uint16_t)(sign | (shortened(bits_of_float(size), 13) - 0x1c000));
}

double npu_load(const npu_view *view, size_t offset)
{
    const void *data = view->data;
    int whole;
    switch (view->type) {
    case NPU_FLOAT32: return ((const float *)data)[offset];
    case NPU_FLOAT64: return ((const double *)data)[offset];
    case NPU_FLOAT16: return from_half(((const uint16_t *)data)[offset]);
    case NPU_BFLOAT16: return float_of_bits((uint32_t)((const uint16_t *)data)[offset] << 16);
    case NPU_INT32: return ((const int32_t *)data)[offset];
    case NPU_UINT32: return ((const uint32_t *)data)[offset];
    case NPU_INT64: return (double)((const int64_t *)data)[offset];
    case NPU_INT8: whole = ((const int8_t *)data)[offset]; break;
    case NPU_UINT8: whole = ((const uint8_t *)data)[offset]; break;
    case NPU_INT16: whole = ((const int16_t *)data)[offset]; break;
    default: whole = ((const uint16_t *)data)[offset];
    }
    return (float)(whole - view->zero_point) * view->scale;
}

static double saturated(double value, double low, double high)
{
    return value > high ? high : value > low ? rint(value) : low;
}

void npu_store(const npu_view *view, size_t offset, double value)
{
    void *data = view->data;
    double steps = 0;
    if (view->type >= NPU_INT8 && view->type <= NPU_UINT16)
        steps = rintf((float)value / view->scale) + (double)view->zero_point;
    switch (view->type) {
    case NPU_FLOAT32: ((float *)data)[offset] = (float)value; break;
    case NPU_FLOAT64: ((double *)data)[offset] = value; break;
    case NPU_FLOAT16: ((uint16_t *)data)[offset] = to_half((float)value); break;
    case NPU_BFLOAT16:
        ((uint16_t *)data)[offset] = (uint16_t)shortened(bits_of_float((float)value), 16);
        break;
    case NPU_INT8: ((int8_t *)data)[offset] = (int8_t)saturated(steps, -128, 127); break;
    case NPU_UINT8: ((uint8_t *)data)[offset] = (uint8_t)saturated(steps, 0, 255); break;
    case NPU_INT16: ((int16_t *)data)[offset] = (int16_t)saturated(steps, -32768, 32767); break;
    case NPU_UINT16: ((uint16_t *)data)[offset] = (uint16_t)saturated(steps, 0, 65535); break;
    case NPU_INT32:
        ((int32_t *)data)[offset] = (int32_t)saturated(value, INT32_MIN, INT32_MAX);
        break;
    case NPU_UINT32: ((uint32_t *)data)[offset] = (uint32_t)saturated(value, 0, UINT32_MAX); break;
    case NPU_INT64: ((int64_t *)data)[offset] = (int64_t)saturated(value, -0x1p62, 0x1p62); break;
    }
}
