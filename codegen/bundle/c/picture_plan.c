/* Where a frame lies on the input, and which of its pixels make each of the input's. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "picture.h"
#include "runtime.h"

/* The twin of `placement` in run.py. */
static npu_placement placed(const npu_picture *picture, int64_t width, int64_t height)
{
    const npu_preparation *how = picture->how;
    npu_placement place = {picture->width, picture->height, 0, 0};
    if (how->resize == NPU_CROP) {
        int shorter = place.width < place.height ? place.width : place.height;
        int64_t from = how->crop_from ? how->crop_from : shorter;
        int64_t across = place.width * from / shorter, down = place.height * from / shorter;
        int is_tall = width * down <= height * across;
        place.width = (int)(is_tall ? across : down * width / height);
        place.height = (int)(is_tall ? across * height / width : down);
        place.left = (int)rint((picture->width - place.width) / 2.0);
        place.top = (int)rint((picture->height - place.height) / 2.0);
    } else if (how->resize != NPU_STRETCH) {
        double scale = fmin(place.width / (double)width, place.height / (double)height);
        place.width = (int)fmax(1, rint(scale * (double)width));
        place.height = (int)fmax(1, rint(scale * (double)height));
        if (how->resize == NPU_LETTERBOX) {
            place.left = (picture->width - place.width) / 2;
            place.top = (picture->height - place.height) / 2;
        }
    }
    return place;
}

static int clamped(int place, int size)
{
    return place < 0 ? 0 : place >= size ? size - 1 : place;
}

/* Two taps of 11 bits. Only along a row does OpenCV give an edge's pixel the whole weight. */
static void opencv_taps(npu_axis *axis, int first, int own, int resized, int is_row)
{
    double scale = 1 / ((double)resized / own);
    for (int i = 0; i < axis->count; i++) {
        float centre = (float)((first + i + 0.5) * scale - 0.5);
        int below = (int)floorf(centre);
        float beyond = is_row && (below < 0 || below >= own - 1) ? 0 : centre - (float)below;
        axis->places[2 * i] = clamped(below, own);
        axis->places[2 * i + 1] = clamped(below + 1, own);
        axis->weights[2 * i] = (int32_t)rintf((1 - beyond) * 2048);
        axis->weights[2 * i + 1] = (int32_t)rintf(beyond * 2048);
    }
}

/* A whole odd factor, such as from 1920 to 640, puts all the weight on one pixel. */
static void drop_idle_taps(npu_axis *axis)
{
    for (int i = 0; i < axis->count; i++)
        if (axis->weights[2 * i + 1])
            return;
    for (int i = 0; i < axis->count; i++) {
        axis->places[i] = axis->places[2 * i];
        axis->weights[i] = axis->weights[2 * i];
    }
    axis->taps = 1;
}

static double kernel(npu_interpolation kind, double distance)
{
    double x = fabs(distance);
    if (kind == NPU_PILLOW)
        return x < 1 ? 1 - x : 0;
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static double reach(npu_interpolation kind, int own, int resized)
{
    return (kind == NPU_PILLOW ? 1 : 2) * fmax(1, (double)own / resized);
}

/* Pillow widens its kernel by the factor that it shrinks by. Weights have 22 bits. */
static void pillow_taps(npu_axis *axis, int first, int own, int resized, npu_interpolation kind)
{
    double scale = (double)own / resized, narrowing = 1 / fmax(1, scale);
    double radius = reach(kind, own, resized);
    for (int i = 0; i < axis->count; i++) {
        double centre = (first + i + 0.5) * scale, total = 0;
        int low = (int)fmax(0, centre - radius + 0.5), high = (int)fmin(own, centre + radius + 0.5);
        for (int x = low; x < high; x++)
            total += kernel(kind, (x - centre + 0.5) * narrowing);
        int from = low < own - axis->taps ? low : own - axis->taps;
        for (int k = 0, x = from; k < axis->taps; k++, x++) {
            double weight = x < low || x >= high ? 0 : kernel(kind, (x - centre + 0.5) * narrowing);
            weight = weight / total * (1 << 22);
            axis->places[i * axis->taps + k] = x;
            axis->weights[i * axis->taps + k] = (int32_t)(weight + (weight < 0 ? -0.5 : 0.5));
        }
    }
}

static npu_axis measured(npu_interpolation kind, int own, int resized, int corner, int size)
{
    npu_axis axis = {.start = corner > 0 ? corner : 0, .taps = 2};
    axis.count = (corner + resized < size ? corner + resized : size) - axis.start;
    if (kind != NPU_OPENCV)
        axis.taps = (int)fmin(own, ceil(2 * reach(kind, own, resized)) + 1);
    return axis;
}

static void *carved(const npu_picture *picture, size_t *used, size_t bytes)
{
    size_t start = *used;
    *used += (bytes + 15) / 16 * 16;
    return *used <= picture->room ? picture->memory + start : NULL;
}

/* Returns the bytes that are needed. */
static size_t lay_out(npu_picture *picture, int frame_width)
{
    size_t used = 0, line = (size_t)picture->across.count * 3;
    npu_axis *axes[] = {&picture->across, &picture->down};
    for (int i = 0; i < 2; i++) {
        size_t bytes = (size_t)axes[i]->count * (size_t)axes[i]->taps * sizeof(int32_t);
        axes[i]->places = carved(picture, &used, bytes);
        axes[i]->weights = carved(picture, &used, bytes);
    }
    picture->columns = carved(picture, &used, (size_t)frame_width * sizeof(int32_t));
    picture->converted = carved(picture, &used, (size_t)frame_width * 3);
    picture->held = carved(picture, &used, (size_t)picture->down.taps * sizeof(int32_t));
    picture->rows = carved(picture, &used, (size_t)picture->down.taps * line * sizeof(int16_t));
    picture->sums = carved(picture, &used, line * sizeof(int32_t));
    picture->line = carved(picture, &used, line);
    picture->canvas = carved(picture, &used, (size_t)picture->width * 4);
    return used;
}

/* Lists the columns that have a tap, and turns each tap's column into its byte in a row. */
static void gather_columns(npu_picture *picture, int frame_width)
{
    int32_t *places = picture->across.places, *columns = picture->columns;
    int taps = picture->across.count * picture->across.taps, count = 0;
    if (!picture->is_read_in_place) {
        memset(columns, 0, (size_t)frame_width * sizeof *columns);
        for (int i = 0; i < taps; i++)
            columns[places[i]] = 1;
        for (int x = 0; x < frame_width; x++)
            columns[x] = columns[x] ? count++ : -1;
        for (int i = 0; i < taps; i++)
            places[i] = columns[places[i]];
        for (int x = 0; x < frame_width; x++)
            if (columns[x] >= 0)
                columns[columns[x]] = x;
    }
    picture->column_count = count;
    for (int i = 0; i < taps; i++)
        places[i] *= picture->colours;
}

int npu_picture_plan(npu_picture *picture, const npu_frame *frame)
{
    npu_interpolation kind = picture->how->interpolation;
    npu_placement place = placed(picture, frame->width, frame->height);
    npu_axis *across = &picture->across, *down = &picture->down;
    picture->frame.width = 0;
    *across = measured(kind, frame->width, place.width, place.left, picture->width);
    *down = measured(kind, frame->height, place.height, place.top, picture->height);

    size_t needed = lay_out(picture, frame->width);
    if (needed > picture->room) {
        free(picture->memory);
        picture->memory = npu_allocate(needed, 1);
        picture->room = picture->memory ? needed : 0;
        if (!picture->memory)
            return -1;
        lay_out(picture, frame->width);
    }
    if (kind == NPU_OPENCV) {
        opencv_taps(across, across->start - place.left, frame->width, place.width, 1);
        opencv_taps(down, down->start - place.top, frame->height, place.height, 0);
        drop_idle_taps(across);
        drop_idle_taps(down);
    } else {
        pillow_taps(across, across->start - place.left, frame->width, place.width, kind);
        pillow_taps(down, down->start - place.top, frame->height, place.height, kind);
    }
    int is_packed = frame->format == NPU_RGB || frame->format == NPU_BGR;
    picture->is_read_in_place = picture->colours == 3 ? is_packed : frame->format == NPU_GREY;
    gather_columns(picture, frame->width);
    picture->placement = place;
    picture->frame = *frame;
    return 0;
}
