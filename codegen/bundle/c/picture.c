/* Converting, resizing and padding a frame in one pass, straight into the runtime's buffer.
 *
 * The integer arithmetic is that of OpenCV's INTER_LINEAR, or of Pillow's resize, to the last bit.
 */
#include "picture.h"

#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { LONGEST_SIDE = 32768 };

static size_t element(const npu_picture *picture, int sample, int channel, int y, int x)
{
    size_t pixels = (size_t)picture->width * (size_t)picture->height;
    size_t pixel = (size_t)y * (size_t)picture->width + (size_t)x;
    size_t start = (size_t)sample * pixels * (size_t)picture->channels;
    if (picture->port->channel_axis == picture->port->tensor.rank - 1)
        return start + pixel * (size_t)picture->channels + (size_t)channel;
    return start + (size_t)channel * pixels + pixel;
}

static size_t place(const npu_picture *picture, int sample, int channel, int y, int x)
{
    return npu_offset(picture->view, element(picture, sample, channel, y, x));
}

static uint8_t byte(int32_t value)
{
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

void npu_picture_open(npu_picture *picture, const npu_preparation *how, const npu_port *port,
                      const npu_view *view)
{
    const int *end = port->tensor.shape + port->tensor.rank;
    int is_last = port->channel_axis == port->tensor.rank - 1;
    *picture = (npu_picture){.how = how, .port = port, .view = view};
    picture->height = end[is_last ? -3 : -2];
    picture->width = end[is_last ? -2 : -1];
    picture->channels = port->tensor.shape[port->channel_axis];
    picture->colours = picture->channels == 1 ? 1 : 3;
    for (int i = 0; i < 256; i++)
        picture->light[i] = (i > 16 ? i - 16 : 0) * 1220542 + (1 << 19);
    for (int i = 0; i < (int)sizeof picture->bytes; i++)
        picture->bytes[i] = byte(i - NPU_OVERSHOOT);

    size_t first = place(picture, 0, 0, 0, 0), step = place(picture, 0, 0, 0, 1) - first;
    picture->is_plain = view->type == NPU_UINT8 && step == (size_t)picture->channels;
    for (int channel = 0; channel < picture->channels; channel++) {
        npu_view levels = *view;
        levels.data = picture->levels[channel];
        size_t index = element(picture, 0, channel, 0, 0);
        picture->is_plain &= place(picture, 0, channel, 0, 0) == first + (size_t)channel;
        for (size_t level = 0; level < 256; level++) {
            npu_store(&levels, level, npu_normalized(port, view, index, (double)level));
            picture->is_plain &= ((uint8_t *)levels.data)[level] == level;
        }
    }
}

void npu_picture_close(npu_picture *picture)
{
    free(picture->memory);
}

static uint8_t grey(int32_t red, int32_t green, int32_t blue)
{
    return (uint8_t)((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16);
}

/* The needed columns of a row of NV12, with red at `red`: 0 or 2. BT.601 in 20 bits, as OpenCV's. */
static void from_nv12(const npu_picture *picture, const npu_frame *frame, int y, int red,
                      uint8_t *restrict out)
{
    const uint8_t *row = frame->pixels + (size_t)y * frame->stride;
    const uint8_t *chroma = frame->chroma + (size_t)(y / 2) * frame->stride;
    const uint8_t *bytes = picture->bytes + NPU_OVERSHOOT;
    const int32_t *column = picture->columns, *end = column + picture->column_count;
    for (; column < end; column++, out += 3) {
        const uint8_t *pair = chroma + (*column & ~1);
        int32_t light = picture->light[row[*column]], u = pair[0] - 128, v = pair[1] - 128;
        out[red] = bytes[(light + 1673527 * v) >> 20];
        out[1] = bytes[(light - 852492 * v - 409993 * u) >> 20];
        out[2 - red] = bytes[(light + 2116026 * u) >> 20];
    }
}

/* A row of the frame with as many colours as the input. Converted rows are RGB. */
static const uint8_t *frame_row(const npu_picture *picture, const npu_frame *frame, int y)
{
    const uint8_t *row = frame->pixels + (size_t)y * frame->stride;
    if (picture->is_read_in_place)
        return row;
    const int32_t *columns = picture->columns;
    const int count = picture->column_count, is_grey = picture->colours == 1;
    uint8_t *restrict out = picture->converted;
    if (frame->format == NPU_NV12) {
        from_nv12(picture, frame, y, 0, out);
        for (int i = 0; is_grey && i < count; i++)
            out[i] = grey(out[3 * i], out[3 * i + 1], out[3 * i + 2]);
    } else if (frame->format == NPU_GREY) {
        for (int i = 0; i < count; i++)
            memset(out + 3 * i, row[columns[i]], 3);
    } else {
        int red = frame->format == NPU_RGB ? 0 : 2;
        for (int i = 0; i < count; i++) {
            const uint8_t *pixel = row + 3 * columns[i];
            out[i] = grey(pixel[red], pixel[1], pixel[2 - red]);
        }
    }
    return out;
}

/* In the next three, `first` is the colour of `row` that comes first in the input: 0 or 2. */

static void pick_across(const npu_picture *picture, const uint8_t *restrict row, int first,
                        uint8_t *restrict out)
{
    const int32_t *places = picture->across.places;
    const int count = picture->across.count, colours = picture->colours;
    for (int i = 0; colours == 1 && i < count; i++)
        out[i] = row[places[i]];
    for (int i = 0; colours == 3 && i < count; i++, out += 3) {
        const uint8_t *pixel = row + places[i];
        out[0] = pixel[first];
        out[1] = pixel[1];
        out[2] = pixel[2 - first];
    }
}

static void opencv_across(const npu_picture *picture, const uint8_t *restrict row, int first,
                          int16_t *restrict out)
{
    const npu_axis axis = picture->across;
    const int colours = picture->colours, second = axis.taps - 1;
    for (int i = 0; i < axis.count * axis.taps; i += axis.taps, out += colours) {
        const uint8_t *a = row + axis.places[i], *b = row + axis.places[i + second];
        int32_t near = axis.weights[i], far = second ? axis.weights[i + 1] : 0;
        out[0] = (int16_t)((a[first] * near + b[first] * far) >> 4);
        if (colours == 3) {
            out[1] = (int16_t)((a[1] * near + b[1] * far) >> 4);
            out[2] = (int16_t)((a[2 - first] * near + b[2 - first] * far) >> 4);
        }
    }
}

static void pillow_across(const npu_picture *picture, const uint8_t *restrict row, int first,
                          int16_t *restrict out)
{
    const npu_axis axis = picture->across;
    const int colours = picture->colours;
    for (int i = 0; i < axis.count * axis.taps; i += axis.taps, out += colours) {
        const uint8_t *pixel = row + axis.places[i];
        int32_t sums[3] = {1 << 21, 1 << 21, 1 << 21};
        for (int k = 0; colours == 1 && k < axis.taps; k++)
            sums[0] += pixel[k] * axis.weights[i + k];
        for (int k = 0; colours == 3 && k < axis.taps; k++, pixel += 3) {
            sums[0] += pixel[first] * axis.weights[i + k];
            sums[1] += pixel[1] * axis.weights[i + k];
            sums[2] += pixel[2 - first] * axis.weights[i + k];
        }
        for (int c = 0; c < colours; c++)
            out[c] = byte(sums[c] >> 22);
    }
}

/* A row of the frame at the new width. The last few are kept, since neighbours share them. */
static const int16_t *narrowed_row(npu_picture *picture, const npu_frame *frame, int y, int first)
{
    int slot = y % picture->down.taps;
    int16_t *row = (int16_t *)picture->rows + (size_t)slot * (size_t)picture->across.count * 3;
    if (picture->held[slot] != y) {
        int is_opencv = picture->how->interpolation == NPU_OPENCV;
        (is_opencv ? opencv_across : pillow_across)(picture, frame_row(picture, frame, y), first,
                                                    row);
        picture->held[slot] = y;
    }
    return row;
}

static void resized_row(npu_picture *picture, const npu_frame *frame, int y, uint8_t *restrict out)
{
    const int taps = picture->down.taps, length = picture->across.count * picture->colours;
    const int32_t *places = picture->down.places + y * taps;
    const int32_t *weights = picture->down.weights + y * taps;
    npu_format order = picture->is_read_in_place ? frame->format : NPU_RGB;
    int first = picture->colours == 3 && order != picture->how->channel_order ? 2 : 0;

    int only_picks = taps == 1 && picture->across.taps == 1;
    if (only_picks && frame->format == NPU_NV12 && picture->colours == 3 &&
        picture->across.count == picture->column_count) {
        from_nv12(picture, frame, places[0], first, out);
    } else if (only_picks) {
        pick_across(picture, frame_row(picture, frame, places[0]), first, out);
    } else if (picture->how->interpolation == NPU_OPENCV) {
        const int16_t *upper = narrowed_row(picture, frame, places[0], first);
        const int16_t *lower = narrowed_row(picture, frame, places[taps - 1], first);
        const int16_t near = (int16_t)weights[0], far = (int16_t)(taps == 2 ? weights[1] : 0);
        for (int i = 0; i < length; i++) {
            int16_t sum = (int16_t)((upper[i] * near >> 16) + (lower[i] * far >> 16) + 2);
            out[i] = (uint8_t)(sum >> 2);
        }
    } else {
        int32_t *restrict sums = picture->sums;
        memset(sums, 0, (size_t)length * sizeof *sums);
        for (int k = 0; k < taps; k++) {
            const int32_t weight = weights[k];
            if (!weight)
                continue;
            const int16_t *row = narrowed_row(picture, frame, places[k], first);
            for (int i = 0; i < length; i++)
                sums[i] += row[i] * weight;
        }
        for (int i = 0; i < length; i++)
            out[i] = byte((sums[i] + (1 << 21)) >> 22);
    }
}

#define LOOK_UP(type)                                                                              \
    for (size_t x = 0; x < width; x++)                                                             \
    memcpy(out + x * step * sizeof(type), levels + in[x * channels] * sizeof(type), sizeof(type))

static void store_row(const npu_picture *picture, int sample, int y)
{
    const size_t width = (size_t)picture->width, channels = (size_t)picture->channels;
    const size_t size = npu_type_size(picture->view->type);
    uint8_t *data = picture->view->data;
    if (picture->is_plain) {
        memcpy(data + place(picture, sample, 0, y, 0), picture->canvas, width * channels);
        return;
    }
    for (int channel = 0; channel < picture->channels; channel++) {
        size_t start = place(picture, sample, channel, y, 0);
        size_t step = width > 1 ? place(picture, sample, channel, y, 1) - start : 0;
        const uint8_t *restrict in = picture->canvas + channel;
        const uint8_t *restrict levels = (const uint8_t *)picture->levels[channel];
        uint8_t *restrict out = data + start * size;
        switch (size) {
        case 1: LOOK_UP(uint8_t); break;
        case 2: LOOK_UP(uint16_t); break;
        case 4: LOOK_UP(uint32_t); break;
        default: LOOK_UP(uint64_t);
        }
    }
}

static void draw_row(npu_picture *picture, const npu_frame *frame, int y)
{
    uint8_t *inside = picture->canvas + picture->across.start * picture->channels;
    int is_inside = y >= picture->down.start && y < picture->down.start + picture->down.count;
    memset(picture->canvas, picture->how->pad_value, (size_t)(picture->width * picture->channels));
    if (is_inside)
        resized_row(picture, frame, y - picture->down.start,
                    picture->channels == 4 ? picture->line : inside);
    for (int x = 0; is_inside && picture->channels == 4 && x < picture->across.count; x++) {
        memcpy(inside + 4 * x, picture->line + 3 * x, 3);
        inside[4 * x + 3] = 255;
    }
}

/* Checks a frame, and fills in what was left to the defaults. */
static int complete(npu_frame *frame)
{
    if (!frame->pixels || (unsigned)frame->format > NPU_GREY)
        return npu_fail("The frame has no pixels, or an unknown format.");
    if (frame->width < 1 || frame->height < 1 || frame->width > LONGEST_SIDE ||
        frame->height > LONGEST_SIDE)
        return npu_fail("The frame is %dx%d. Each side must be from 1 to %d.", frame->width,
                        frame->height, LONGEST_SIDE);
    if (frame->format == NPU_NV12 && (frame->width % 2 || frame->height % 2))
        return npu_fail("The frame is %dx%d, but NV12 has even sides.", frame->width,
                        frame->height);
    size_t row = (size_t)frame->width * (frame->format <= NPU_BGR ? 3 : 1);
    if (frame->stride && frame->stride < row)
        return npu_fail("The stride is %zu, but a row has %zu bytes. Give it in bytes.",
                        frame->stride, row);
    frame->stride = frame->stride ? frame->stride : row;
    if (!frame->chroma && frame->format == NPU_NV12)
        frame->chroma = frame->pixels + frame->stride * (size_t)frame->height;
    return 0;
}

int npu_picture_fill(npu_picture *picture, const npu_frame *given)
{
    npu_frame frame = *given;
    const npu_frame *last = &picture->frame;
    if (complete(&frame))
        return -1;
    int is_alike = frame.width == last->width && frame.height == last->height;
    if (!(is_alike && frame.format == last->format) && npu_picture_plan(picture, &frame))
        return -1;
    for (int slot = 0; slot < picture->down.taps; slot++)
        picture->held[slot] = -1;
    int batch = picture->port->tensor.rank == 4 ? picture->port->tensor.shape[0] : 1;
    for (int y = 0; y < picture->height; y++) {
        draw_row(picture, &frame, y);
        for (int sample = 0; sample < batch; sample++)
            store_row(picture, sample, y);
    }
    return 0;
}
