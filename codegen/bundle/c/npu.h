/* Runs this bundle's model on the NPU, and gives its answers in the pixels of your frame.
 *
 * A call that fails returns NULL or -1, and npu_error() says why. One thread at a time may use a
 * model or a pool. Nothing is allocated after the first frame of a size.
 */
#ifndef NPU_H
#define NPU_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct npu_bundle npu_bundle;
typedef struct npu_model npu_model;
typedef struct npu_pool npu_pool;

/* NV12 is BT.601 of limited range, as cameras and video decoders give it. */
typedef enum { NPU_RGB, NPU_BGR, NPU_NV12, NPU_GREY } npu_format;

typedef struct {
    npu_format format;
    int width, height;
    const uint8_t *pixels;
    size_t stride;         /* Bytes from one row to the next. 0: the rows have no padding. */
    const uint8_t *chroma; /* NV12's second plane. NULL: it follows the last row. */
} npu_frame;

typedef enum { NPU_CLASSES, NPU_BOXES, NPU_POINTS, NPU_MASKS, NPU_TEXT, NPU_EMBEDDINGS } npu_task;

typedef struct {
    float x, y, score;
} npu_point;

/* What a task does not give is 0 or NULL. */
typedef struct {
    npu_task task;
    int class_index;
    const char *name; /* Of the class, if the bundle has names. */
    float score;
    float box[4];            /* Left, top, right, bottom. */
    float angle;             /* Radians by which an oriented box is turned about its centre. */
    float share;             /* Of a map's pixels, that are of this class. */
    const npu_point *points; /* A box's keypoints, or the one point that this answer is. */
    int point_count;
    const char *text;        /* UTF-8, if the bundle has the alphabet. */
    const int *letters;      /* The text as classes. */
    const float *embedding;  /* Its length is 1. */
    int length;              /* How many letters, or numbers of the embedding, there are. */
    int decoder, level, row; /* Where in the outputs it was found. */
} npu_answer;

typedef struct {
    int width, height;
    const uint8_t *pixels; /* 1 on the object, and 0 elsewhere. */
    float box[4];          /* Where the whole map lies on the frame. */
} npu_mask;

/* All zeros are the defaults. */
typedef struct {
    int size;        /* Which of the bundle's sizes. */
    int part;        /* Which of the NPU's parts, where the host computes between them. */
    float threshold; /* The least score of a box. */
    float iou;       /* The overlap above which NMS drops the lesser box. */
    int floats;      /* Set it to give a picture input other values than bytes. */
    /* For a second bundle in one program: compile its constants.c with -DNPU_BUNDLE=other,
     * declare `extern const npu_bundle other;` and give &other. */
    const npu_bundle *bundle;
} npu_options;

/* Why this thread's last call failed. */
const char *npu_error(void);

/* `options` may be NULL. While a model loads, stdout and stderr may pass through a pipe. */
npu_model *npu_open(const char *bundle_folder, const npu_options *options);
void npu_close(npu_model *model);

/* Prepares the frame, runs and decodes. Returns the number of answers, which last until the
 * model's next run. */
int npu_infer(npu_model *model, const npu_frame *frame, const npu_answer **answers);

/* The mask of one of the last answers. It lasts until the next call. */
int npu_get_mask(npu_model *model, const npu_answer *answer, npu_mask *mask);

/* Writes answers as a JSON array, in the manner of snprintf. */
size_t npu_json(const npu_model *model, const npu_answer *answers, int count, char *text,
                size_t room);

/* The same steps one by one, and raw tensors. All are in the ONNX model's layout. */

typedef enum {
    NPU_FLOAT32,
    NPU_FLOAT16,
    NPU_BFLOAT16,
    NPU_FLOAT64,
    NPU_INT8,
    NPU_UINT8,
    NPU_INT16,
    NPU_UINT16,
    NPU_INT32,
    NPU_UINT32,
    NPU_INT64
} npu_type;

typedef struct {
    const char *name;
    int rank, shape[8];
    size_t count;
} npu_tensor;

/* NULL past the last one. Inputs that carry state are not among them. */
const npu_tensor *npu_input(const npu_model *model, int index);
const npu_tensor *npu_output(const npu_model *model, int index);

int npu_set_frame(npu_model *model, int input, const npu_frame *frame);
/* The values are those before mean and std. */
int npu_set_input(npu_model *model, int input, const void *values, npu_type type);
int npu_run(npu_model *model);
int npu_get_answers(npu_model *model, const npu_answer **answers);
int npu_get_output(const npu_model *model, int output, float *values);
/* Clears the state that is carried from run to run. */
void npu_reset(npu_model *model);
/* Whether a key-value cache has no room for another run. */
int npu_is_full(const npu_model *model);

/* A pool runs several frames at once, each on a core of its own, and keeps their order. */

/* With 0 contexts there is one for each core, and at least two. */
npu_pool *npu_pool_open(const char *bundle_folder, const npu_options *options, int contexts);
void npu_pool_close(npu_pool *pool);
/* How many more frames it takes now. */
int npu_pool_room(const npu_pool *pool);
/* The frame's pixels must stay as they are until its result has been taken. */
int npu_pool_submit(npu_pool *pool, const npu_frame *frame);
/* Waits for the oldest frame. Read the model's answers or outputs before the next submit. */
npu_model *npu_pool_next(npu_pool *pool);

#ifdef __cplusplus
}
#endif
#endif
