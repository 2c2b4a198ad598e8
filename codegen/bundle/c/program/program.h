/* The parts of the program `run`. A user's own program needs none of them. */
#ifndef NPU_PROGRAM_H
#define NPU_PROGRAM_H

#include <stdio.h>

#include "../model.h"

/* What the program prints. The runtimes print to stdout too, so that goes to stderr. */
extern FILE *said;

typedef struct {
    npu_view view; /* Its data is the caller's to free. */
    npu_tensor tensor;
} array;

/* What a file holds for one input: frames, or else an array. */
typedef struct {
    const char *path;
    uint8_t *bytes;
    npu_frame frame;
    int frame_count;
    size_t frame_bytes;
    array values;
} source;

/* `nv12` has the size of raw frames. With a width of 0, the file says what it is. */
int read_source(source *read, const char *path, const int nv12[2]);
void free_source(source *read);
/* The arrays of an uncompressed .npz file, which must have `count` of them. */
array *read_arrays(const char *path, int count);
void free_arrays(array *arrays, int count);
int holds_bytes(const array *values);

uint32_t crc32_of(const uint8_t *bytes, size_t size);
/* The path lasts until the next call. */
const char *joined(const char *folder, const char *name);

/* 0 if it passes, 1 if it fails, and -1 if it cannot run. */
int self_test(const char *folder);

typedef struct {
    const char *folder, *file;
    npu_options options;
    int contexts, frames;
    const source *picture; /* NULL for a made-up camera frame. */
} benchmark_plan;

int benchmark(const benchmark_plan *plan);

#endif
