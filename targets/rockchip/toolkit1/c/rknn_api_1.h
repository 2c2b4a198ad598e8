/* The calls of Toolkit 1.x's librknn_api that are used, declared so that no SDK is needed. */
#ifndef NPU_RKNN_API_1_H
#define NPU_RKNN_API_1_H

#include <stdint.h>

#ifdef __arm__
typedef uint32_t rk_context;
#else
typedef uint64_t rk_context;
#endif

enum { RK_FLAG_COLLECT_PERF_MASK = 8 };
enum {
    RK_QUERY_IN_OUT_NUM,
    RK_QUERY_INPUT_ATTR,
    RK_QUERY_OUTPUT_ATTR,
    RK_QUERY_PERF_DETAIL,
    RK_QUERY_SDK_VERSION = 5
};
enum { RK_TENSOR_FLOAT32, RK_TENSOR_FLOAT16, RK_TENSOR_INT8, RK_TENSOR_UINT8, RK_TENSOR_INT16 };
enum { RK_TENSOR_QNT_DFP = 1, RK_TENSOR_QNT_AFFINE_ASYMMETRIC };
enum { RK_TENSOR_NHWC = 1 };

typedef struct {
    uint32_t n_input, n_output;
} rk_input_output_num;

typedef struct {
    uint32_t index, n_dims, dims[16];
    char name[256];
    uint32_t n_elems, size;
    int fmt, type, qnt_type;
    int8_t fl;
    uint32_t zp;
    float scale;
} rk_tensor_attr;

typedef struct {
    uint32_t index;
    void *buf;
    uint32_t size;
    uint8_t pass_through;
    int type, fmt;
} rk_input;

typedef struct {
    uint8_t want_float, is_prealloc;
    uint32_t index;
    void *buf;
    uint32_t size;
} rk_output;

typedef struct {
    char *perf_data;
    uint64_t data_len;
} rk_perf_detail;

typedef struct {
    char api_version[256], drv_version[256];
} rk_sdk_version;

typedef struct {
    int (*rknn_init)(rk_context *, void *bytes, uint32_t size, uint32_t flags);
    int (*rknn_destroy)(rk_context);
    int (*rknn_query)(rk_context, int what, void *answer, uint32_t size);
    int (*rknn_inputs_set)(rk_context, uint32_t count, rk_input *);
    int (*rknn_run)(rk_context, void *more);
    int (*rknn_outputs_get)(rk_context, uint32_t count, rk_output *, void *more);
    int (*rknn_outputs_release)(rk_context, uint32_t count, rk_output *);
} rk_calls;

#endif
