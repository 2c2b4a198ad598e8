/* What npuopt knows of a model. constants.c, the one generated file, fills these in. */
#ifndef NPU_CONSTANTS_H
#define NPU_CONSTANTS_H

#include "npu.h"

typedef enum { NPU_STRETCH, NPU_LETTERBOX, NPU_PAD, NPU_CROP } npu_resize;
typedef enum { NPU_OPENCV, NPU_PILLOW, NPU_PILLOW_BICUBIC } npu_interpolation;

typedef struct {
    npu_format channel_order;
    npu_resize resize;
    npu_interpolation interpolation;
    int pad_value, crop_from;
} npu_preparation;

/* An input or output of a compiled file. */
typedef struct {
    npu_tensor tensor;
    const char *stored_name;
    int is_picture, channel_axis;
    int is_transposed; /* The file takes it as NHWC, and ONNX as NCHW. */
    /* Unless the file's first layers apply them. Element i has mean[i / run % means]. */
    const float *mean, *std;
    size_t means, run;
    int runtime_normalizes; /* The runtime knows them, and applies them to what it converts. */
    int is_state, source;   /* The output `source` becomes this input. */
    int most;               /* Unless 0, this input counts a cache's steps, up to so many. */
    int gives_integers, own_zero_point; /* The model ends in a QuantizeLinear. */
    float step;                         /* An integer's worth, for the self-test. */
    uint32_t prepared_crc;              /* Of the test picture's pixels. */
} npu_port;

/* A table in an output: (i, j) is element start + i * row + j * column. Absent if 0 wide. */
typedef struct {
    int output;
    size_t start, row, column;
    int width;
} npu_field;

typedef enum { NPU_NONE, NPU_SIGMOID, NPU_SOFTMAX } npu_activation;
typedef enum { NPU_CORNERS, NPU_CENTRE, NPU_LOG_SIZE, NPU_DISTANCES } npu_coding;

/* The candidates of one stride of a detector. */
typedef struct {
    int count;
    npu_activation activation;
    float unit[2];
    int columns, repeats; /* Of its cells. Without columns, positions count from the corner. */
    float stride, offset;
    npu_field box, scores, objectness, class_index, points, angle, mask;
    npu_field box_end; /* The second half of `box`, where that lies elsewhere. */
} npu_level;

/* The twin of one of the manifest's decoders. */
typedef struct {
    npu_task task;
    const char *output;
    const char *const *names;
    int name_count;
    npu_activation activation;
    npu_field scores, x, y; /* Points without x and y are the peaks of the rows of `scores`. */
    int count, columns;     /* The rows of those fields, and the width of a map. */
    int most, blank;
    float unit[2];
    int has_threshold, has_iou, has_background, background;
    float threshold, iou;

    npu_coding coding;
    int bins, root, every_class, point_size, prototypes, input[2];
    const npu_level *levels;
    int level_count;
} npu_decoder;

typedef struct {
    const char *file;
    uint32_t crc;
    size_t bytes;
    int has_several_sizes;
    const npu_port *inputs, *outputs;
    int input_count, output_count;
    const npu_decoder *decoders;
    int decoder_count;
    const char *why_no_answers;
    double estimate_ms; /* 0 if there is none. */

    const char *sample, *reference, *answers; /* For the self-test, as are the next two. */
    float tolerance, test_threshold;
} npu_part;

typedef struct {
    const char *name;
    const npu_part *parts;
    int part_count;
} npu_size;

struct npu_bundle {
    const char *chip, *library, *test_picture;
    int chip_cores, cores; /* How many it has, and how many share one run. */
    npu_preparation preparation;
    const npu_size *sizes;
    int size_count;
};

#ifndef NPU_BUNDLE
#define NPU_BUNDLE npu_this_bundle
#endif
extern const npu_bundle NPU_BUNDLE;

#endif
