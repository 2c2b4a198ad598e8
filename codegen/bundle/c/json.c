/* Answers as JSON, with the keys in run.py's order. */
#include "json.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "decode.h"

void npu_put(npu_writer *writer, const char *text)
{
    for (; *text; text++, writer->length++)
        if (writer->length + 1 < writer->room)
            writer->text[writer->length] = *text;
    if (writer->room)
        writer->text[writer->length < writer->room ? writer->length : writer->room - 1] = 0;
}

void npu_put_string(npu_writer *writer, const char *before, const char *value)
{
    static const char SPECIAL[] = "\"\\\b\f\n\r\t", ESCAPED[] = "\"\\bfnrt";
    npu_put(writer, before);
    npu_put(writer, value ? "\"" : "null");
    for (const char *byte = value; value && *byte; byte++) {
        char piece[8] = {*byte};
        const char *special = strchr(SPECIAL, *byte);
        if (special)
            snprintf(piece, sizeof piece, "\\%c", ESCAPED[special - SPECIAL]);
        else if ((unsigned char)*byte < ' ')
            snprintf(piece, sizeof piece, "\\u%04x", (unsigned char)*byte);
        npu_put(writer, piece);
    }
    npu_put(writer, value ? "\"" : "");
}

void npu_put_number(npu_writer *writer, const char *before, double value)
{
    char digits[32] = "null";
    if (isfinite(value))
        snprintf(digits, sizeof digits, value == rint(value) ? "%.15g" : "%.6g", value);
    if (strchr(digits, ',')) /* The program may have set a locale. */
        *strchr(digits, ',') = '.';
    npu_put(writer, before);
    npu_put(writer, digits);
}

static void put_numbers(npu_writer *writer, const char *before, const float *values, int count)
{
    npu_put(writer, before);
    npu_put(writer, "[");
    for (int i = 0; i < count; i++)
        npu_put_number(writer, i ? ", " : "", values[i]);
    npu_put(writer, "]");
}

static void put_point(npu_writer *writer, const char *before, const npu_point *point, int size)
{
    float values[] = {point->x, point->y, point->score};
    put_numbers(writer, before, values, size);
}

static void put_class(npu_writer *writer, const char *before, const npu_answer *answer)
{
    npu_put(writer, before);
    npu_put_number(writer, "\"class\": ", answer->class_index);
    if (answer->name)
        npu_put_string(writer, ", \"name\": ", answer->name);
}

static void put_answer(npu_writer *writer, const npu_decoder *spec, const npu_answer *answer)
{
    switch (answer->task) {
    case NPU_CLASSES:
        npu_put_number(writer, "\"score\": ", answer->score);
        put_class(writer, ", ", answer);
        break;
    case NPU_BOXES:
        put_numbers(writer, "\"box\": ", answer->box, 4);
        npu_put_number(writer, ", \"score\": ", answer->score);
        put_class(writer, ", ", answer);
        for (int i = 0; i < answer->point_count; i++)
            put_point(writer, i ? ", " : ", \"points\": [", &answer->points[i], spec->point_size);
        npu_put(writer, answer->point_count ? "]" : "");
        if (spec->levels[0].angle.width)
            npu_put_number(writer, ", \"angle\": ", answer->angle);
        break;
    case NPU_POINTS:
        put_point(writer, "\"point\": ", answer->points, 2);
        if (spec->scores.width)
            npu_put_number(writer, ", \"score\": ", answer->score);
        break;
    case NPU_MASKS:
        put_numbers(writer, "\"box\": ", answer->box, 4);
        put_class(writer, ", ", answer);
        npu_put_number(writer, ", \"share\": ", answer->share);
        break;
    case NPU_TEXT:
        if (answer->text)
            npu_put_string(writer, "\"text\": ", answer->text);
        npu_put_number(writer, answer->text ? ", \"score\": " : "\"score\": ", answer->score);
        npu_put(writer, ", \"classes\": [");
        for (int i = 0; i < answer->length; i++)
            npu_put_number(writer, i ? ", " : "", answer->letters[i]);
        npu_put(writer, "]");
        break;
    case NPU_EMBEDDINGS: put_numbers(writer, "\"embedding\": ", answer->embedding, answer->length);
    }
}

size_t npu_write_json(const npu_part *part, const npu_answer *answers, int count, char *text,
                      size_t room)
{
    npu_writer writer = {text, room, 0};
    npu_put(&writer, "[");
    for (int i = 0; i < count; i++) {
        const npu_decoder *spec = &part->decoders[answers[i].decoder];
        npu_put(&writer, i ? ", {" : "{");
        put_answer(&writer, spec, &answers[i]);
        if (part->decoder_count > 1)
            npu_put_string(&writer, ", \"output\": ", spec->output);
        npu_put(&writer, "}");
    }
    npu_put(&writer, "]");
    return writer.length;
}
