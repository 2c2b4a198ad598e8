/* A detector's boxes: the threshold on stored scores first, then NMS on the few that pass. */
#include <math.h>
#include <string.h>

#include "decode.h"
#include "runtime.h"

enum { MOST_COMPARED = 3000 };

static const npu_tensor *prototypes(const npu_reader *reader)
{
    return &reader->part->outputs[reader->spec->prototypes].tensor;
}

int npu_boxes_open(npu_reader *reader)
{
    const npu_decoder *spec = reader->spec;
    size_t rows = 0, points = 0;
    if (!(reader->tables = npu_allocate(2 * (size_t)spec->level_count, sizeof(npu_table))))
        return -1;
    reader->table_count = 2 * spec->level_count;
    for (int i = 0; i < reader->table_count; i++) {
        const npu_level *level = &spec->levels[i / 2];
        npu_field field = i % 2 ? level->objectness : level->scores;
        if (npu_table_open(&reader->tables[i], &reader->views[field.output], field, level->count))
            return -1;
        rows += i % 2 ? 0 : (size_t)level->count;
    }
    reader->most = spec->most;
    if (spec->levels[0].points.width)
        points = (size_t)(spec->most * spec->levels[0].points.width / spec->point_size);
    if (spec->levels[0].mask.width) {
        size_t pixels = prototypes(reader)->count / (size_t)spec->levels[0].mask.width;
        if (!(reader->mask = npu_allocate(pixels, 1)) ||
            !(reader->numbers = npu_allocate((size_t)spec->levels[0].mask.width, sizeof(float))))
            return -1;
    }
    reader->marks = npu_allocate(rows, 1);
    reader->points = npu_allocate(points, sizeof(npu_point));
    reader->room = (int)rows + (spec->every_class ? 2 * MOST_COMPARED : 0);
    reader->candidates = npu_allocate((size_t)reader->room, sizeof(npu_candidate));
    return reader->marks && reader->points && reader->candidates ? 0 : -1;
}

/* What a score must exceed before its activation, if its row is to pass. It errs low, since
 * rounding can take the other factor of a product a little over 1. */
static float least_logit(const npu_reader *reader, const npu_level *level)
{
    float least = 0.95f * reader->threshold * (reader->spec->root ? reader->threshold : 1);
    if (reader->threshold <= 0)
        return -INFINITY;
    if (level->activation == NPU_NONE)
        return least;
    return least < 1 ? logf(least / (1 - least)) : INFINITY;
}

static int is_better(const npu_candidate *a, const npu_candidate *b)
{
    if (a->score != b->score)
        return a->score > b->score;
    if (a->level != b->level)
        return a->level < b->level;
    return a->row != b->row ? a->row < b->row : a->class_index < b->class_index;
}

/* A heap gives the best ones in turn without sorting the rest, and qsort may allocate. */
static void sift(npu_candidate *heap, int count, int place)
{
    npu_candidate sinking = heap[place];
    for (int child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && is_better(&heap[child + 1], &heap[child]);
        if (!is_better(&heap[child], &sinking))
            break;
        heap[place] = heap[child];
    }
    heap[place] = sinking;
}

static void make_heap(npu_candidate *heap, int count)
{
    for (int place = count / 2 - 1; place >= 0; place--)
        sift(heap, count, place);
}

/* The heap is then one shorter. */
static npu_candidate take_best(npu_candidate *heap, int count)
{
    npu_candidate best = heap[0];
    heap[0] = heap[count - 1];
    sift(heap, count - 1, 0);
    return best;
}

/* Only rows that count for several classes can fill the room. Then the best are kept. */
static int make_room(npu_candidate *heap, int count)
{
    make_heap(heap, count);
    for (int left = count; left > count - MOST_COMPARED; left--) {
        npu_candidate best = take_best(heap, left);
        heap[left - 1] = best;
    }
    memmove(heap, heap + count - MOST_COMPARED, MOST_COMPARED * sizeof *heap);
    return MOST_COMPARED;
}

/* Returns the new number of candidates, as does the next. */
static int add_if_sure(npu_reader *reader, int index, int row, int column, int count)
{
    const npu_decoder *spec = reader->spec;
    const npu_level *level = &spec->levels[index];
    npu_activation squash = level->activation == NPU_SIGMOID ? NPU_SIGMOID : NPU_NONE;
    float score = npu_activated(reader, level->activation, &level->scores, row, column);
    if (level->objectness.width)
        score *= npu_activated(reader, squash, &level->objectness, row, 0);
    score = spec->root ? sqrtf(score) : score;
    if (!(score > reader->threshold))
        return count;
    int found = spec->has_background && column > spec->background ? column - 1 : column;
    if (level->class_index.width) {
        float given = npu_cell(reader->views, &level->class_index, row, 0);
        found = fabsf(given) < 1e9f ? (int)rintf(given) : -1;
    }
    count = count < reader->room ? count : make_room(reader->candidates, count);
    reader->candidates[count] = (npu_candidate){score, index, row, found, {0}, 0};
    return count + 1;
}

static int add_candidates(npu_reader *reader, int index, int count)
{
    const npu_decoder *spec = reader->spec;
    const npu_level *level = &spec->levels[index];
    const npu_table *scores = &reader->tables[2 * index];
    const int skipped = spec->has_background ? spec->background : -1;
    const int is_softmax = level->activation == NPU_SOFTMAX;
    const float least = least_logit(reader, level);
    if (is_softmax)
        memset(reader->marks, 1, (size_t)level->count);
    else
        npu_table_mark(level->objectness.width ? scores + 1 : scores, least, reader->marks);

    for (int row = 0; row < level->count; row++) {
        if (!reader->marks[row])
            continue;
        int best = npu_table_best(scores, row, skipped);
        /* A softmax is at most the sigmoid of the lead over the background. */
        if (is_softmax && skipped >= 0 &&
            npu_cell(reader->views, &level->scores, row, best) -
                    npu_cell(reader->views, &level->scores, row, skipped) <
                least)
            continue;
        int end = spec->every_class ? level->scores.width : best + 1;
        for (int column = spec->every_class ? 0 : best; column < end; column++)
            count = column == skipped ? count : add_if_sure(reader, index, row, column, count);
    }
    return count;
}

static float origin(const npu_level *level, int row, int axis)
{
    if (!level->columns)
        return 0;
    int cell = row / level->repeats;
    return ((float)(axis ? cell / level->columns : cell % level->columns) + level->offset) *
           level->stride;
}

/* With several bins, a side is the mean of their softmax. */
static float box_number(const npu_reader *reader, const npu_level *level, int row, int side)
{
    const npu_field *field = side > 1 && level->box_end.width ? &level->box_end : &level->box;
    side -= field == &level->box ? 0 : 2;
    int bins = reader->spec->bins;
    if (bins <= 1)
        return npu_cell(reader->views, field, row, side);
    float most = -INFINITY, total = 0, weighted = 0;
    for (int j = 0; j < bins; j++)
        most = fmaxf(most, npu_cell(reader->views, field, row, side * bins + j));
    for (int j = 0; j < bins; j++) {
        float weight = expf(npu_cell(reader->views, field, row, side * bins + j) - most);
        total += weight;
        weighted += (float)j * weight;
    }
    return weighted / total;
}

static void locate(const npu_reader *reader, npu_candidate *found)
{
    const npu_level *level = &reader->spec->levels[found->level];
    const npu_coding coding = reader->spec->coding;
    for (int axis = 0; axis < 2; axis++) {
        float unit = level->unit[axis], from = origin(level, found->row, axis);
        float first = box_number(reader, level, found->row, axis) * unit;
        float second = box_number(reader, level, found->row, axis + 2);
        second = (coding == NPU_LOG_SIZE ? expf(fminf(second, 20)) : second) * unit;
        float *low = &found->box[axis], *high = &found->box[axis + 2];
        if (coding == NPU_CORNERS) {
            *low = first;
            *high = second;
        } else if (coding == NPU_DISTANCES) {
            *low = from - first;
            *high = from + second;
        } else {
            *low = from + first - second / 2;
            *high = from + first + second / 2;
        }
    }
    if (level->angle.width)
        found->angle = npu_cell(reader->views, &level->angle, found->row, 0);
}

static float area(const float *box)
{
    return fmaxf(box[2] - box[0], 0) * fmaxf(box[3] - box[1], 0);
}

static float upright_overlap(const float *a, const float *b)
{
    if (a[0] >= b[2] || b[0] >= a[2] || a[1] >= b[3] || b[1] >= a[3])
        return 0;
    float both[] = {fmaxf(a[0], b[0]), fmaxf(a[1], b[1]), fminf(a[2], b[2]), fminf(a[3], b[3])};
    return area(both) / (area(a) + area(b) - area(both));
}

typedef struct {
    double x, y, xx, yy, xy;
} gaussian;

static gaussian gaussian_of(const npu_candidate *found)
{
    const float *box = found->box;
    double along = pow(fmax(box[2] - box[0], 0), 2) / 12,
           across = pow(fmax(box[3] - box[1], 0), 2) / 12;
    double c = cos(found->angle), s = sin(found->angle);
    return (gaussian){(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, along * c * c + across * s * s,
                      along * s * s + across * c * c, (along - across) * c * s};
}

/* ProbIoU: one less the Hellinger distance between the boxes as Gaussians. */
static float turned_overlap(const npu_candidate *one, const npu_candidate *other)
{
    gaussian a = gaussian_of(one), b = gaussian_of(other);
    double xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy, x = a.x - b.x, y = a.y - b.y;
    double joint = xx * yy - xy * xy + 1e-12;
    double areas = (double)area(one->box) * area(other->box) / 36 + 1e-12;
    double distance =
        (xx * y * y + yy * x * x - 2 * xy * x * y) / (4 * joint) + log(joint / areas) / 2;
    return (float)(1 - sqrt(1 - exp(-fmin(fmax(distance, 0), 100))));
}

static int is_covered(const npu_reader *reader, const npu_candidate *found,
                      const npu_candidate *kept, int count)
{
    int is_turned = reader->spec->levels[0].angle.width;
    for (int i = 0; reader->spec->has_iou && i < count; i++) {
        if (kept[i].class_index != found->class_index)
            continue;
        float overlap =
            is_turned ? turned_overlap(&kept[i], found) : upright_overlap(kept[i].box, found->box);
        if (overlap > reader->iou)
            return 1;
    }
    return 0;
}

static npu_answer answer_of(const npu_reader *reader, const npu_candidate *found, int index)
{
    const npu_level *level = &reader->spec->levels[found->level];
    const int size = reader->spec->point_size;
    npu_answer answer = {.class_index = found->class_index,
                         .score = found->score,
                         .angle = found->angle,
                         .level = found->level,
                         .row = found->row};
    npu_map_box(reader, found->box, !level->angle.width, answer.box);
    if (!level->points.width)
        return answer;
    answer.point_count = level->points.width / size;
    npu_point *points = reader->points + index * answer.point_count;
    for (int p = 0; p < answer.point_count; p++) {
        float place[3] = {0};
        for (int i = 0; i < size; i++)
            place[i] = npu_cell(reader->views, &level->points, found->row, p * size + i);
        for (int axis = 0; axis < 2; axis++) {
            float on_input = origin(level, found->row, axis) + place[axis] * level->unit[axis];
            place[axis] = npu_on_frame(reader, axis, on_input);
        }
        points[p] = (npu_point){place[0], place[1], place[2]};
    }
    answer.points = points;
    return answer;
}

int npu_boxes_read(npu_reader *reader, npu_answer *answers)
{
    npu_candidate *heap = reader->candidates;
    int total = 0, kept = 0;
    for (int level = 0; level < reader->spec->level_count; level++)
        total = add_candidates(reader, level, total);
    make_heap(heap, total);

    /* The kept ones gather at the end, in the room that the heap gives up. */
    for (int left = total; left && total - left < MOST_COMPARED && kept < reader->most;) {
        npu_candidate found = take_best(heap, left--);
        locate(reader, &found);
        if (is_covered(reader, &found, heap + total - kept, kept))
            continue;
        answers[kept] = answer_of(reader, &found, kept);
        heap[total - ++kept] = found;
    }
    return kept;
}

int npu_boxes_mask(npu_reader *reader, const npu_answer *answer, npu_mask *mask)
{
    const npu_decoder *spec = reader->spec;
    const npu_field *weights = &spec->levels[answer->level].mask;
    const npu_view *maps = &reader->views[spec->prototypes];
    const int height = prototypes(reader)->shape[2], width = prototypes(reader)->shape[3];
    npu_candidate found = {.level = answer->level, .row = answer->row};
    locate(reader, &found);
    for (int j = 0; j < weights->width; j++)
        reader->numbers[j] = npu_cell(reader->views, weights, answer->row, j);
    for (int i = 0; i < width * height; i++) {
        float x = (float)(i % width) * (float)spec->input[0] / (float)width;
        float y = (float)(i / width) * (float)spec->input[1] / (float)height, sum = 0;
        int is_inside =
            x >= found.box[0] && x < found.box[2] && y >= found.box[1] && y < found.box[3];
        for (int j = 0; is_inside && j < weights->width; j++)
            sum += reader->numbers[j] * npu_value(maps, (size_t)(j * width * height + i));
        reader->mask[i] = sum > 0;
    }
    float whole[] = {0, 0, (float)spec->input[0], (float)spec->input[1]};
    *mask = (npu_mask){width, height, reader->mask, {0}};
    npu_map_box(reader, whole, 0, mask->box);
    return 0;
}
