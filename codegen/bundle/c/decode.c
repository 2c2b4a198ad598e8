/* Classes, points, masks, text and embeddings. Boxes have a file of their own. */
#include "decode.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { MOST_MAP_CLASSES = 1024 }; /* Of a map that holds its classes as whole numbers. */

float npu_activated(const npu_reader *reader, npu_activation activation, const npu_field *field,
                    int row, int column)
{
    float value = npu_cell(reader->views, field, row, column);
    if (activation == NPU_NONE)
        return value;
    if (activation == NPU_SIGMOID)
        return (float)(1 / (1 + exp(-(double)value)));
    double total = 0;
    for (int j = 0; j < field->width; j++)
        total += expf(npu_cell(reader->views, field, row, j) - value);
    return (float)(1 / total);
}

void npu_map_box(const npu_reader *reader, const float *box, int clips, float *mapped)
{
    for (int i = 0; i < 4; i++) {
        float side = (float)reader->mapping.size[i % 2];
        mapped[i] = npu_on_frame(reader, i % 2, box[i]);
        if (clips && side)
            mapped[i] = fminf(fmaxf(mapped[i], 0), side);
    }
}

static int read_classes(npu_reader *reader, npu_answer *answers)
{
    const npu_field *scores = &reader->spec->scores;
    int count = 0;
    for (int j = 0; j < scores->width; j++) {
        float value = npu_cell(reader->views, scores, 0, j);
        if (count == reader->most && !(value > answers[count - 1].score))
            continue;
        int place = count < reader->most ? count++ : count - 1;
        for (; place && value > answers[place - 1].score; place--)
            answers[place] = answers[place - 1];
        answers[place] = (npu_answer){.class_index = j, .score = value};
    }
    for (int i = 0; i < count; i++)
        answers[i].score =
            npu_activated(reader, reader->spec->activation, scores, 0, answers[i].class_index);
    return count;
}

static int read_points(npu_reader *reader, npu_answer *answers)
{
    const npu_decoder *spec = reader->spec;
    for (int i = 0; i < spec->count; i++) {
        int peak = spec->x.width ? 0 : npu_table_best(reader->tables, i, -1);
        float x =
            spec->x.width ? npu_cell(reader->views, &spec->x, i, 0) : peak % spec->columns + .5f;
        float y =
            spec->y.width ? npu_cell(reader->views, &spec->y, i, 0) : peak / spec->columns + .5f;
        float score = spec->scores.width ? npu_cell(reader->views, &spec->scores, i, peak) : 0;
        reader->points[i] = (npu_point){npu_on_frame(reader, 0, x * spec->unit[0]),
                                        npu_on_frame(reader, 1, y * spec->unit[1]), score};
        answers[i] = (npu_answer){.score = score, .points = reader->points + i, .point_count = 1};
    }
    return spec->count;
}

static float class_of_pixel(const npu_reader *reader, int pixel)
{
    const npu_decoder *spec = reader->spec;
    if (spec->scores.width > 1)
        return (float)npu_table_best(reader->tables, pixel, -1);
    float value = npu_cell(reader->views, &spec->scores, pixel, 0);
    return spec->has_threshold ? value > spec->threshold : rintf(value);
}

static int read_masks(npu_reader *reader, npu_answer *answers)
{
    const npu_decoder *spec = reader->spec;
    memset(answers, 0, (size_t)reader->most * sizeof *answers);
    for (int i = 0; i < spec->count; i++) {
        float found = class_of_pixel(reader, i);
        if (!(found >= 0 && found < (float)reader->most))
            return npu_fail("'%s' holds the class %g. The C runner takes 0 to %d.", spec->output,
                            found, reader->most - 1);
        npu_answer *answer = &answers[reader->classes[i] = (int)found];
        float x = (float)(i % spec->columns), y = (float)(i / spec->columns), *box = answer->box;
        if (!answer->length++) {
            box[0] = x;
            box[1] = y;
        }
        box[0] = x < box[0] ? x : box[0];
        box[2] = x < box[2] ? box[2] : x + 1;
        box[3] = y + 1;
    }
    int count = 0;
    for (int index = 1; index < reader->most; index++) {
        npu_answer found = answers[index];
        if (!found.length)
            continue;
        for (int i = 0; i < 4; i++)
            found.box[i] *= spec->unit[i % 2];
        answers[count] = (npu_answer){.class_index = index};
        answers[count].share = (float)found.length / (float)spec->count;
        npu_map_box(reader, found.box, 1, answers[count++].box);
    }
    return count;
}

static int read_text(npu_reader *reader, npu_answer *answers)
{
    const npu_decoder *spec = reader->spec;
    npu_answer answer = {.letters = reader->classes, .text = spec->names ? reader->text : NULL};
    char *end = reader->text;
    for (int step = 0, last = spec->blank; step < spec->count; step++) {
        int letter = npu_table_best(reader->tables, step, -1);
        if (letter != spec->blank && letter != last) {
            float score =
                npu_activated(reader, reader->spec->activation, &spec->scores, step, letter);
            answer.score = answer.length && answer.score < score ? answer.score : score;
            reader->classes[answer.length++] = letter;
            for (const char *byte = spec->names ? spec->names[letter] : ""; *byte; byte++)
                *end++ = *byte;
        }
        last = letter;
    }
    *end = 0;
    answers[0] = answer;
    return 1;
}

static int read_embedding(npu_reader *reader, npu_answer *answers)
{
    const npu_field *field = &reader->spec->scores;
    double squares = 0;
    for (int j = 0; j < field->width; j++) {
        reader->numbers[j] = npu_cell(reader->views, field, 0, j);
        squares += (double)reader->numbers[j] * reader->numbers[j];
    }
    for (int j = 0; squares && j < field->width; j++)
        reader->numbers[j] = (float)(reader->numbers[j] / sqrt(squares));
    answers[0] = (npu_answer){.embedding = reader->numbers, .length = field->width};
    return 1;
}

static size_t longest_name(const npu_decoder *spec)
{
    size_t longest = 0;
    for (int i = 0; i < spec->name_count; i++)
        longest = strlen(spec->names[i]) > longest ? strlen(spec->names[i]) : longest;
    return longest;
}

static int open_reader(npu_reader *reader)
{
    const npu_decoder *spec = reader->spec;
    size_t count = (size_t)spec->count;
    int has_memory = 1, classes = spec->scores.width;
    switch (spec->task) {
    case NPU_BOXES: return npu_boxes_open(reader);
    case NPU_CLASSES: reader->most = spec->most; return 0;
    case NPU_EMBEDDINGS:
        reader->most = 1;
        return (reader->numbers = npu_allocate((size_t)classes, sizeof(float))) ? 0 : -1;
    case NPU_POINTS:
        reader->most = spec->count;
        has_memory = (reader->points = npu_allocate(count, sizeof(npu_point))) != NULL;
        break;
    case NPU_MASKS:
        reader->most = classes > 1 ? classes : spec->has_threshold ? 2 : MOST_MAP_CLASSES;
        has_memory = (reader->classes = npu_allocate(count, sizeof(int))) &&
                     (reader->mask = npu_allocate(count, 1));
        break;
    case NPU_TEXT:
        reader->most = 1;
        has_memory = (reader->classes = npu_allocate(count, sizeof(int))) &&
                     (reader->text = npu_allocate(count * longest_name(spec) + 1, 1));
    }
    if (!has_memory || !(reader->tables = npu_allocate(1, sizeof(npu_table))))
        return -1;
    reader->table_count = 1;
    return npu_table_open(reader->tables, &reader->views[spec->scores.output], spec->scores,
                          spec->count);
}

int npu_decoding_open(npu_decoding *decoding, const npu_part *part, const npu_view *outputs,
                      float threshold, float iou)
{
    size_t most = 0;
    *decoding = (npu_decoding){0};
    if (!(decoding->readers = npu_allocate((size_t)part->decoder_count, sizeof(npu_reader))))
        return -1;
    while (decoding->reader_count < part->decoder_count) {
        const npu_decoder *spec = &part->decoders[decoding->reader_count];
        npu_reader *reader = &decoding->readers[decoding->reader_count++];
        *reader = (npu_reader){.spec = spec, .views = outputs, .part = part};
        reader->threshold = threshold ? threshold : spec->threshold;
        reader->iou = iou ? iou : spec->iou;
        if (open_reader(reader))
            return -1;
        most += (size_t)reader->most;
    }
    return (decoding->answers = npu_allocate(most, sizeof(npu_answer))) ? 0 : -1;
}

void npu_decoding_close(npu_decoding *decoding)
{
    for (int i = 0; i < decoding->reader_count; i++) {
        npu_reader *reader = &decoding->readers[i];
        for (int j = 0; j < reader->table_count; j++)
            npu_table_close(&reader->tables[j]);
        void *owned[] = {reader->tables, reader->marks,   reader->mask, reader->candidates,
                         reader->points, reader->classes, reader->text, reader->numbers};
        for (size_t j = 0; j < sizeof owned / sizeof *owned; j++)
            free(owned[j]);
    }
    free(decoding->readers);
    free(decoding->answers);
}

int npu_decode(npu_decoding *decoding, npu_mapping mapping)
{
    static int (*const READ[])(npu_reader *, npu_answer *) = {
        [NPU_CLASSES] = read_classes, [NPU_BOXES] = npu_boxes_read,
        [NPU_POINTS] = read_points,   [NPU_MASKS] = read_masks,
        [NPU_TEXT] = read_text,       [NPU_EMBEDDINGS] = read_embedding,
    };
    int total = 0;
    for (int i = 0; i < decoding->reader_count; i++) {
        npu_reader *reader = &decoding->readers[i];
        const npu_decoder *spec = reader->spec;
        reader->mapping = mapping;
        int count = READ[spec->task](reader, decoding->answers + total);
        if (count < 0)
            return -1;
        for (; count; count--) {
            npu_answer *answer = &decoding->answers[total++];
            int has_name = answer->class_index >= 0 && answer->class_index < spec->name_count;
            answer->task = spec->task;
            answer->decoder = i;
            if (has_name && spec->task != NPU_TEXT)
                answer->name = spec->names[answer->class_index];
        }
    }
    return total;
}

int npu_decode_mask(npu_decoding *decoding, const npu_answer *answer, npu_mask *mask)
{
    npu_reader *reader = &decoding->readers[answer->decoder];
    const npu_decoder *spec = reader->spec;
    if (!reader->mask)
        return npu_fail("This model's answers have no masks.");
    if (spec->task == NPU_BOXES)
        return npu_boxes_mask(reader, answer, mask);
    *mask = (npu_mask){spec->columns, spec->count / spec->columns, reader->mask, {0}};
    for (int i = 0; i < spec->count; i++)
        reader->mask[i] = reader->classes[i] == answer->class_index;
    float whole[] = {0, 0, mask->width * spec->unit[0], mask->height * spec->unit[1]};
    npu_map_box(reader, whole, 0, mask->box);
    return 0;
}
