/* From outputs to answers. These are the twins of the decoders in run.py. */
#ifndef NPU_DECODE_H
#define NPU_DECODE_H

#include "view.h"

/* From the input's pixels to the frame's: x * scale[0] + shift[0], and so for y. */
typedef struct {
    float scale[2], shift[2];
    int size[2]; /* The frame's, to which boxes are clipped. 0 without a frame. */
} npu_mapping;

typedef struct {
    float score;
    int level, row, class_index;
    float box[4], angle; /* In the input's pixels. */
} npu_candidate;

/* One decoder, with all the memory that it will need. */
typedef struct {
    const npu_decoder *spec;
    const npu_view *views;
    const npu_part *part;
    float threshold, iou;
    npu_mapping mapping;
    int most; /* Answers. */

    npu_table *tables; /* The scores. A detector has two for each level, the second objectness. */
    int table_count;
    uint8_t *marks, *mask;
    npu_candidate *candidates;
    int room; /* For so many. */
    npu_point *points;
    int *classes;
    char *text;
    float *numbers;
} npu_reader;

typedef struct {
    npu_reader *readers;
    int reader_count;
    npu_answer *answers;
} npu_decoding;

int npu_decoding_open(npu_decoding *decoding, const npu_part *part, const npu_view *outputs,
                      float threshold, float iou);
void npu_decoding_close(npu_decoding *decoding);
/* Returns the number of answers. */
int npu_decode(npu_decoding *decoding, npu_mapping mapping);
int npu_decode_mask(npu_decoding *decoding, const npu_answer *answer, npu_mask *mask);
size_t npu_write_json(const npu_part *part, const npu_answer *answers, int count, char *text,
                      size_t room);

int npu_boxes_open(npu_reader *reader);
int npu_boxes_read(npu_reader *reader, npu_answer *answers);
int npu_boxes_mask(npu_reader *reader, const npu_answer *answer, npu_mask *mask);

/* One column of a row of scores, after the activation. */
float npu_activated(const npu_reader *reader, npu_activation activation, const npu_field *field,
                    int row, int column);

static inline float npu_on_frame(const npu_reader *reader, int axis, float place)
{
    return place * reader->mapping.scale[axis] + reader->mapping.shift[axis];
}

/* Moves corners from the input to the frame. */
void npu_map_box(const npu_reader *reader, const float *box, int clips, float *mapped);

#endif
