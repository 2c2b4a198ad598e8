/* The calls of cviruntime that are used, declared so that no SDK is needed. */
#ifndef NPU_CVIRT_H
#define NPU_CVIRT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CV_FMT_FP32,
    CV_FMT_INT32,
    CV_FMT_UINT32,
    CV_FMT_BF16,
    CV_FMT_INT16,
    CV_FMT_UINT16,
    CV_FMT_INT8,
    CV_FMT_UINT8
};

typedef struct {
    int32_t dim[6];
    size_t dim_size;
} CV_SHAPE;

typedef struct {
    char *name;
    CV_SHAPE shape;
    int fmt;
    size_t count, mem_size;
    uint8_t *sys_mem;
    uint64_t paddr;
    int mem_type;
    float qscale;
    int zero_point, pixel_format;
    bool aligned;
    float mean[3], scale[3];
    void *owner;
    char reserved[32];
} CV_TENSOR;

typedef struct {
    int (*CVI_NN_RegisterModel)(const char *path, void **model);
    int (*CVI_NN_GetInputOutputTensors)(void *model, CV_TENSOR **inputs, int32_t *,
                                        CV_TENSOR **outputs, int32_t *);
    void *(*CVI_NN_TensorPtr)(CV_TENSOR *);
    int (*CVI_NN_Forward)(void *model, CV_TENSOR *inputs, int32_t, CV_TENSOR *outputs, int32_t);
    int (*CVI_NN_CleanupModel)(void *model);
} cv_calls;

#endif
