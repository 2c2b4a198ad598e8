/* The calls of librknnrt and librknnmrt that are used, declared so that no SDK is needed. */
#ifndef NPU_RKNNRT_H
#define NPU_RKNNRT_H

#include <stdint.h>

#ifdef __arm__
typedef uint32_t rk_context;
#else
typedef uint64_t rk_context;
#endif

enum { RK_FLAG_COLLECT_PERF_MASK = 8 };
enum {
    RK_QUERY_IN_OUT_NUM = 0,
    RK_QUERY_INPUT_ATTR = 1,
    RK_QUERY_PERF_DETAIL = 3,
    RK_QUERY_SDK_VERSION = 5,
    RK_QUERY_NATIVE_INPUT_ATTR = 8,
    RK_QUERY_NATIVE_OUTPUT_ATTR = 9,
    RK_QUERY_CURRENT_NATIVE_INPUT_ATTR = 16,
    RK_QUERY_CURRENT_NATIVE_OUTPUT_ATTR = 17
};
enum {
    RK_TENSOR_FLOAT32,
    RK_TENSOR_FLOAT16,
    RK_TENSOR_INT8,
    RK_TENSOR_UINT8,
    RK_TENSOR_INT16,
    RK_TENSOR_UINT16,
    RK_TENSOR_INT32,
    RK_TENSOR_UINT32,
    RK_TENSOR_INT64,
    RK_TENSOR_BOOL,
    RK_TENSOR_BFLOAT16 = 11
};
enum { RK_TENSOR_QNT_DFP = 1, RK_TENSOR_QNT_AFFINE_ASYMMETRIC };
enum { RK_TENSOR_NCHW, RK_TENSOR_NHWC, RK_TENSOR_NC1HWC2 };

typedef struct {
    uint32_t n_input, n_output;
} rk_input_output_num;

typedef struct {
    uint32_t index, n_dims, dims[16];
    char name[256];
    uint32_t n_elems, size;
    int fmt, type, qnt_type;
    int8_t fl;
    int32_t zp;
    float scale;
    uint32_t w_stride, size_with_stride;
    uint8_t pass_through;
    uint32_t h_stride;
} rk_tensor_attr;

typedef struct {
    void *virt_addr;
    uint64_t phys_addr;
    int32_t fd, offset;
    uint32_t size, flags;
    void *priv_data;
} rk_tensor_mem;

typedef struct {
    char *perf_data;
    uint64_t data_len;
} rk_perf_detail;

typedef struct {
    char api_version[256], drv_version[256];
} rk_sdk_version;

typedef struct {
    int (*rknn_init)(rk_context *, void *path, uint32_t size, uint32_t flags, void *more);
    int (*rknn_destroy)(rk_context);
    int (*rknn_query)(rk_context, int what, void *answer, uint32_t size);
    int (*rknn_set_core_mask)(rk_context, int mask);
    int (*rknn_set_input_shapes)(rk_context, uint32_t count, rk_tensor_attr *);
    rk_tensor_mem *(*rknn_create_mem)(rk_context, uint32_t size);
    int (*rknn_destroy_mem)(rk_context, rk_tensor_mem *);
    int (*rknn_set_io_mem)(rk_context, rk_tensor_mem *, rk_tensor_attr *);
    int (*rknn_run)(rk_context, void *more);
} rk_calls;

#endif
